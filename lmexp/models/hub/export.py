"""Write a model as a Hugging Face folder."""

import dataclasses
import json
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from lmexp.contracts import Tokenizer, Weights
from lmexp.errors import RunError, UserError
from lmexp.models.base import LanguageModel, meta_parameters
from lmexp.models.decoder import Decoder
from lmexp.models.hub import configs
from lmexp.models.hub.conversions import stored_form
from lmexp.models.hub.names import Format, place
from lmexp.models.hub.wrapped import Wrapped
from lmexp.models.weights import check_names, check_shapes

SHARD_BYTES = 2 * 10**9  # also the most that is held in memory

Tensors = Iterable[tuple[str, Tensor]]


class Exported(NamedTuple):
    architecture: str | None  # the class that loads it in transformers, if there is one
    self_contained: bool  # False where the folder lacks a user's own code, or the quantization


def export_model(
    model: LanguageModel, weights: Weights, tokenizer: Tokenizer, folder: Path, dtype: torch.dtype | None = None
) -> Exported:
    """`model` gives only the shape, and may be on the meta device. `dtype` defaults to the weights'."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already holds something: export to a new or empty folder.")
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    check_names(shapes, weights.shapes)
    check_shapes(shapes, weights, set())
    dtype = dtype or weights.read(min(shapes, key=lambda name: len(shapes[name]))).dtype
    config, tensors = _describe(model, weights)
    stops = list(tokenizer.stop_ids)
    tokens = {
        "bos_token_id": tokenizer.separator_id if tokenizer.start_id is None else tokenizer.start_id,
        "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
    }
    config |= tokens | dict.fromkeys(["dtype", "torch_dtype"], str(dtype).removeprefix("torch."))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create {folder}: {error.strerror}.") from None
    try:
        _write_shards(tensors, folder, dtype)
        tokenizer.save(folder)
        _write_json(folder / "generation_config.json", tokens)
        for path in folder.glob("*.safetensors"):  # which the library makes readable by their owner alone
            shutil.copymode(folder / "generation_config.json", path)
        if isinstance(model, Wrapped) and model.transformer.is_custom_code():
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(model.transformer, folder, config)
            custom_object_save(model.transformer.config, folder, config)
        _write_json(folder / "config.json", config)  # last, so that an unfinished export does not load
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)  # all that it holds is ours, since it was empty
        if isinstance(error, OSError | SafetensorError):
            raise RunError(f"Could not write {folder}: {error}") from None
        raise
    if config["model_type"] == configs.OWN_TYPE:
        return Exported(None, config["decoder"] is not None)
    return Exported(config["architectures"][0], True)


def _describe(model: LanguageModel, weights: Weights) -> tuple[dict[str, Any], Tensors]:
    """The config, and the tensors under the names that go with it."""
    original = model.resolved_config.get("config")
    plain = not getattr(model, "quantized", False)
    if isinstance(model, Wrapped) and plain:
        config = json.loads(model.transformer.config.to_json_string())
        config["architectures"] = [type(model.transformer).__name__]
        return config, stored_form(weights, model.transformer)
    shape = model if type(model) is Decoder and plain else None  # a subclass may compute anything
    known = shape and configs.transformers_config(shape)
    if not shape or not known:
        return configs.own_config(shape), ((name, weights.read(name)) for name in weights.shapes)
    if original:  # keep its family and everything that other tools read in it
        kind = original["model_type"]
        classes = [configs.LLAMA_CLASSES[kind]] if kind in configs.LLAMA_CLASSES else known["architectures"]
        known = original | {"vocab_size": model.vocab_size, "architectures": classes}
        known.pop("auto_map", None)  # that code never ran, and is not copied
    return known, _renamed(shape, weights, "gpt2" if known["model_type"] == "gpt2" else "llama")


def _renamed(model: Decoder, weights: Weights, form: Format) -> Iterator[tuple[str, Tensor]]:
    if form == "gpt2":  # which always has biases: those that this model lacks are zero
        with meta_parameters():
            model = dataclasses.replace(model, bias=True)
    parts = defaultdict(list)
    for name, parameter in model.named_parameters():
        where = place(name, form, model.layers)
        parts[where.key, where.transposed].append((name, parameter.shape))
    for (key, transposed), named in parts.items():
        pieces = [weights.read(name) if name in weights.shapes else torch.zeros(size) for name, size in named]
        fused = torch.cat(pieces)
        yield key, fused.t() if transposed else fused


def _shards(tensors: Tensors, dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for key, tensor in tensors:
        # Copied, since safetensors refuses views that share memory.
        tensor = tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True).contiguous()
        if shard and tensor.nbytes + sum(held.nbytes for held in shard.values()) > SHARD_BYTES:
            yield shard
            shard.clear()
        shard[key] = tensor
    yield shard


def _write_shards(tensors: Tensors, folder: Path, dtype: torch.dtype) -> None:
    keys, total_bytes = [], 0
    for number, shard in enumerate(_shards(tensors, dtype), 1):
        save_file(shard, folder / f"{number}.part", metadata={"format": "pt"})
        keys.append(list(shard))
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
    if len(keys) == 1:
        (folder / "1.part").rename(folder / "model.safetensors")
        return
    files: dict[str, str] = {}
    for number, names in enumerate(keys, 1):
        path = (folder / f"{number}.part").rename(folder / f"model-{number:05}-of-{len(keys):05}.safetensors")
        files |= dict.fromkeys(names, path.name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": files}
    _write_json(folder / "model.safetensors.index.json", index)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
