"""Read and write a LoRA adapter as peft stores it."""

import json
import re
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from lmexp.adapters.lora import DOWN, UP, Lora
from lmexp.adapters.stored import StoredAdapter
from lmexp.errors import UserError
from lmexp.models import Decoder, LanguageModel
from lmexp.models.hub import configs
from lmexp.models.hub.causal_lm import HFCausalLM
from lmexp.models.hub.names import TensorLocation, locate
from lmexp.models.hub.repository import Repository, read_json
from lmexp.models.hub.stored import StoredTensor, StoredWeights, open_tensors
from lmexp.models.linears import block_linears, is_transposed
from lmexp.models.weights import some

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
SUFFIXES = {DOWN: ".lora_A.weight", UP: ".lora_B.weight"}
# Each makes the layers compute something else than plain LoRA does.
UNSUPPORTED = (
    *("use_dora", "modules_to_save", "rank_pattern", "alpha_pattern", "lora_bias", "layer_replication", "use_qalora"),
    *("trainable_token_indices", "target_parameters", "alora_invocation_tokens", "arrow_config"),
)


def peft_config(name: str) -> dict[str, Any] | None:
    """None unless the folder or hub name is an adapter's."""
    repository = Repository(name)
    try:
        file = repository.find(CONFIG)
        return read_json(file) if file and not repository.find("config.json") else None
    except UserError:
        if repository.folder:
            raise
        return None  # whoever opens it as a model will say why


def read_peft(name: str, config: dict[str, Any], model: LanguageModel) -> StoredAdapter:
    settings, repository = _settings(name, config), Repository(name)
    stored = open_tensors(repository.find("adapter_model.bin") or repository.require(TENSORS))
    tensors, used = {}, set()
    for layer_name, layer in block_linears(model).items():
        where = _locate(model, layer_name)
        outputs, inputs = layer.weight.shape[:: -1 if is_transposed(layer) else 1]
        if not any(where.key + suffix in stored for suffix in SUFFIXES.values()):
            continue
        for ours, shape in ((DOWN, (settings.rank, inputs)), (UP, (outputs, settings.rank))):
            part = TensorLocation(where.key + SUFFIXES[ours], third=where.third if ours == UP else None)
            if part.key not in stored or stored[part.key].shape != part.stored_shape(shape):
                raise UserError(
                    f"{name} has no {part.key} of shape {list(part.stored_shape(shape))}: {_base_advice(config)}"
                )
            tensors[layer_name + ours] = StoredTensor(shape, partial(_read, stored[part.key], part))
            used.add(part.key)
    if not tensors or stored.keys() - used:
        raise UserError(
            f"{name} has {some(sorted(stored.keys() - used)) or 'nothing'}, and lmexp takes only adapters of the "
            f"linear layers in this model's blocks: {_base_advice(config)}"
        )
    settings.match = _shortest(
        [key.removesuffix(UP) for key in tensors if key.endswith(UP)], list(block_linears(model))
    )
    return StoredAdapter(settings, StoredWeights(tensors), name)


def write_peft(
    folder: Path, model: LanguageModel, adapter: StoredAdapter, base: tuple[str, str | None], dtype: Any
) -> None:
    """`model` is the plain one, and `base` its weights' name and revision."""
    settings, weights, _ = adapter
    layers = block_linears(model)
    places = {name: _locate(model, name) for name in layers}
    adapted = [name for name in layers if name + UP in weights.shapes]
    if any(places[name].third is not None for name in adapted):
        raise UserError(
            "GPT-2 stores q, k and v as one layer, which has one adapter in peft: export without --adapter."
        )
    tensors = {
        places[name].key + theirs: weights.read(name + ours).to(dtype or torch.float32).contiguous()
        for name in adapted
        for ours, theirs in SUFFIXES.items()
    }
    modules = {name: where.key.removeprefix("base_model.model.") for name, where in places.items()}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": settings.rank,
        "lora_alpha": int(settings.alpha) if float(settings.alpha).is_integer() else settings.alpha,
        "lora_dropout": settings.dropout,
        "use_rslora": settings.rslora,
        "bias": "none",
        "fan_in_fan_out": any(places[name].transposed or is_transposed(layers[name]) for name in adapted),
        "target_modules": _shortest([modules[name] for name in adapted], list(modules.values())),
        "base_model_name_or_path": base[0],
        "revision": base[1],
    }
    save_file(tensors, folder / TENSORS, metadata={"format": "pt"})
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    shutil.copymode(folder / CONFIG, folder / TENSORS)  # or only its owner could read it


def _settings(name: str, config: dict[str, Any]) -> Lora:
    faults = [key for key in UNSUPPORTED if config.get(key)] + ["bias"] * (config.get("bias", "none") != "none")
    faults += ["peft_type"] * (str(config.get("peft_type")).upper() != "LORA")
    # These change the base when they start.
    faults += ["init_lora_weights"] * bool(
        re.match("pissa|olora|corda|loftq|lora_ga", str(config.get("init_lora_weights")))
    )
    if faults:
        raise UserError(
            f"{name} has {faults[0]}={config.get(faults[0])}, and lmexp takes only plain LoRA: merge it with peft, and "
            "start from the merged model."
        )
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if not (type(rank) is int and isinstance(alpha, int | float) and rank > 0 and alpha > 0):
        raise UserError(f"The {CONFIG} of {name} needs r and lora_alpha, as positive numbers.")
    return Lora(rank, alpha, dropout=config.get("lora_dropout") or 0.0, rslora=bool(config.get("use_rslora")))


def _locate(model: LanguageModel, layer: str) -> TensorLocation:
    if isinstance(model, HFCausalLM):
        return TensorLocation(f"base_model.model.{layer.removeprefix('transformer.')}")
    if type(model) is not Decoder or model.has_own_parts or not (known := configs.transformers_config(model)):
        raise UserError("peft's format is for the models that transformers has a class for, and this is not one.")
    where = locate(f"{layer}.weight", known["model_type"], model)
    return where._replace(key=f"base_model.model.{where.key.removesuffix('.weight')}")


def _shortest(chosen: list[str], every: list[str]) -> list[str]:
    """Their last words, if those fit no other layer."""
    endings = sorted({name.rpartition(".")[2] for name in chosen})
    return endings if {name for name in every if name.rpartition(".")[2] in endings} == set(chosen) else chosen


def _read(stored: StoredTensor, part: TensorLocation) -> Tensor:
    return part.extract(stored.read()).float()


def _base_advice(config: dict[str, Any]) -> str:
    return f"it was made for {config.get('base_model_name_or_path')}, so choose that with model=hf model.name=..."
