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


def starting_weights(
    model: LanguageModel, seed: int, source: Weights | None = None
) -> Callable[[str], Tensor]:
    """A function from a canonical name to its whole tensor, still right after `model` is cut or sharded.

    The tensors are `source`'s, else the model's own pretrained ones, else drawn from the seed and the name.
    """
    if source is None:
        source = model.pretrained_weights()
    if source is None:
        return partial(draw, copy.deepcopy(model), seed)
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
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


def check_names(wanted: Collection[str], found: Collection[str]) -> None:
    missing = [name for name in wanted if name not in found]
    extra = [name for name in found if name not in wanted]
    faults = [f"lacks {some(missing)}"] * bool(missing) + [f"has the unused {some(extra)}"] * bool(extra)
    if missing + extra == ["head.output.weight"]:
        fix = f"if its head is {'' if missing else 'not '}tied, set model.tie_embeddings={bool(missing)}"
    else:
        fix = "choose the model.* settings that it was trained with, or a complete checkpoint"
    if faults:
        raise UserError(f"The checkpoint {' and '.join(faults)}: {fix}.")


def check_shapes(shapes: dict[str, tuple[int, ...]], source: Weights, growing: set[str]) -> None:
    known_tokens = max((source.shapes[name][0] for name in growing & shapes.keys()), default=0)
    for name, wanted in shapes.items():
        found = tuple(source.shapes[name])
        fix = "choose the model.* settings that it was trained with"
        if name in growing and found == (known_tokens, *wanted[1:]):
            if 0 <= wanted[0] - known_tokens <= MOST_ADDED_TOKENS:
                continue
            fix = f"use the tokenizer that it was trained with, and model.vocab_size={known_tokens}"
        if found != wanted:
            raise UserError(
                f"{name} is {list(found)} in the checkpoint and {list(wanted)} in the model: {fix}."
            )


def some(names: list[str], shown: int = 3) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
