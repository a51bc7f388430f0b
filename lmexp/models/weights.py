"""Where a model's first weights come from: drawn by name, or read strictly from a checkpoint."""

import copy
from collections.abc import Callable, Collection
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from lmexp.contracts import Weights, derive_seed
from lmexp.errors import UserError
from lmexp.models.base import LanguageModel

Model = TypeVar("Model", bound=LanguageModel)

# Enough for a chat template's tokens or for padding. More means that the tokenizer is another one.
MOST_ADDED_TOKENS = 128
ADDED_TOKEN_NOISE = 0.1  # as a share of the spread of the known tokens


def starting_weights(model: LanguageModel, seed: int, source: Weights | None = None) -> Callable[[str], Tensor]:
    """A function from a canonical name to its whole tensor, still right after `model` is cut or sharded.

    The tensors are `source`'s, else the model's own pretrained ones, else drawn from the seed and the name.
    """
    if source is None and model.open_pretrained:
        source = model.open_pretrained(model)
    if source is None:
        return partial(draw, copy.deepcopy(model), seed)
    shapes = model.parameter_shapes()
    check_names(shapes, source.shapes)
    check_shapes(shapes, source, model.vocabulary_names())
    return partial(read, source, shapes, seed)


def materialise(
    model: Model,
    weight: Callable[[str], Tensor],
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Model:
    """Give a whole model its weights in this process. Buffers keep their dtype."""
    made: dict[str, nn.Parameter] = {}
    for name, canonical in model.canonical_names().items():
        if canonical not in made:
            old = model.get_parameter(name)
            value = weight(canonical).to(device, dtype if old.is_floating_point() else old.dtype, copy=True)
            made[canonical] = nn.Parameter(value, old.requires_grad)
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, made[canonical])
    return model.to(device)


def generator_for(seed: int, name: str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(seed, name))


def draw(model: LanguageModel, seed: int, name: str) -> Tensor:
    return model.initial_weight(name, generator_for(seed, name))


def read(source: Weights, shapes: dict[str, tuple[int, ...]], seed: int, name: str) -> Tensor:
    tensor = source.read(name)
    if tensor.is_floating_point():
        tensor = tensor.float()
    if tensor.shape == shapes[name]:
        return tensor
    # Added tokens start near the mean, where they take little probability from the known ones.
    noise = torch.randn(shapes[name][0] - len(tensor), *tensor.shape[1:], generator=generator_for(seed, name))
    return torch.cat([tensor, tensor.mean(dim=0) + ADDED_TOKEN_NOISE * tensor.std(dim=0) * noise])


def check_names(wanted: Collection[str], found: Collection[str], label: str = "the checkpoint") -> None:
    missing = [name for name in wanted if name not in found]
    extra = [name for name in found if name not in wanted]
    faults = [f"Missing from {label}: {some(missing)}."] if missing else []
    faults += [f"In {label} but not in the model: {some(extra)}."] if extra else []
    fix = "Use a whole checkpoint, and the model.* settings that it was trained with."
    if missing + extra == ["head.output.weight"]:
        fix = f"It seems to have been trained with model.tie_embeddings={'true' if missing else 'false'}."
    if faults:
        raise UserError(" ".join([*faults, fix]))


def check_shapes(
    shapes: dict[str, tuple[int, ...]], source: Weights, growing: set[str], label: str = "the checkpoint"
) -> None:
    """The tensors in `growing` may lack a few rows, if all lack the same."""
    known_tokens = max((rows for name in growing & shapes.keys() for rows in source.shapes[name][:1]), default=0)
    for name, wanted in shapes.items():
        found = tuple(source.shapes[name])
        fix = "use the model.* settings that it was trained with"
        if name in growing and found == (known_tokens, *wanted[1:]):
            if 0 <= wanted[0] - known_tokens <= MOST_ADDED_TOKENS:
                continue
            fix = f"use the tokenizer that it was trained with, and model.vocab_size={known_tokens}"
        if found != wanted:
            raise UserError(f"{name} is {list(found)} in {label} and {list(wanted)} in the model: {fix}.")


def some(names: list[str], shown: int = 3) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
