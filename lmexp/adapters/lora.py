"""`adapter=lora`: which layers get an update, where it starts, and how the frozen base is held."""

import difflib
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, NotRequired

import torch
from pydantic import Field
from torch import Tensor, nn
from typing_extensions import TypedDict

from lmexp.adapters.formats import FORMATS, Floats, Format
from lmexp.adapters.layers import LowRank, Packed, PackedGroups
from lmexp.errors import UserError
from lmexp.models import (
    Decoder,
    GroupedLinear,
    LanguageModel,
    block_linears,
    generator_for,
    hub_names,
    is_transposed,
    meta_parameters,
    mix_in,
    weight_uses,
)

DOWN, UP = ".lora_a.weight", ".lora_b.weight"
Weight = Callable[[str], Tensor]
Rank = Annotated[int, Field(gt=0, le=131_072)]
Alpha = Annotated[float, Field(gt=0, le=1e6)]


class LayerRule(TypedDict):
    match: list[str] | str
    rank: NotRequired[Rank]
    alpha: NotRequired[Alpha]


@dataclass
class Lora:
    rank: Rank = 16
    alpha: Alpha = 32.0
    match: list[str] | str = "*"
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    rslora: bool = False
    base: Literal["auto", "bf16", "int8", "nf4"] = "auto"
    base_path: str | None = None  # where the frozen weights are, if they are not the model's own
    also_train: list[str] | str | None = None
    per_layer: list[LayerRule] | None = None

    @property
    def scale(self) -> float:
        return self.alpha / (self.rank**0.5 if self.rslora else self.rank)

    def apply(self, model: LanguageModel, weights: torch.dtype, compute: torch.dtype) -> "Adapted":
        """To a whole model whose parameters are on the meta device."""
        layers, tied, whole = block_linears(model), _tied_weights(model), self._whole(model)
        form = FORMATS.get(self.base) or (Floats(compute) if compute != weights else None)
        matrices = block_linears(model, with_experts=True).items()
        exact = tied | whole  # which are never rounded
        transposed = {f"{name}.weight": is_transposed(layer) for name, layer in matrices if layer.weight not in exact}
        packed = transposed.keys() - {f"{name}.weight" for name in weight_uses(model).inspected} if form else set()
        adapted = Adapted(model.parameter_shapes(), form, transposed, packed, self.dropout)
        for weight in set(model.parameters()) - whole:
            weight.requires_grad_(False)
        settings = self.by_layer(layers)
        # As in peft, a layer that trains whole gets no update.
        if not (chosen := [name for name in _layers(self.match, layers, "match") if layers[name].weight not in whole]):
            raise UserError(
                "adapter.also_train takes every layer of adapter.match, which leaves none for LoRA: narrow it, or "
                "use adapter=none with train.freeze."
            )
        for name in chosen:
            layer, own = layers[name], settings[name]
            if layer.weight in tied:
                raise UserError(
                    f"{name} shares its weight, so no update could be merged into it: narrow adapter.match."
                )
            outputs, inputs = layer.weight.shape[:: -1 if is_transposed(layer) else 1]
            with meta_parameters():
                layer.lora_a, layer.lora_b = (
                    nn.Linear(inputs, own.rank, bias=False),
                    nn.Linear(own.rank, outputs, bias=False),
                )
            layer.lora_scale, layer.lora_dropout, layer.plain_class = own.scale, self.dropout, type(layer)
            mix_in(LowRank, layer)
        adapted.own_shapes = {
            name: shape
            for name, shape in model.parameter_shapes().items()
            if name.endswith((DOWN, UP)) or model.get_parameter(name) in whole
        }
        return adapted

    def by_layer(self, layers: Collection[str]) -> dict[str, "Lora"]:
        """With the rank and alpha of the first rule that fits."""
        settings = dict.fromkeys(layers, self)
        for rule in reversed(self.per_layer or []):
            own = replace(self, rank=rule.get("rank", self.rank), alpha=rule.get("alpha", self.alpha))
            settings |= dict.fromkeys(_layers(rule["match"], layers, "per_layer"), own)
        return settings

    def _whole(self, model: LanguageModel) -> set[Tensor]:
        """A tied weight is found by any of its names, and stays tied."""
        if not self.also_train:
            return set()
        norms, spellings = model.config.branch_norms if isinstance(model, Decoder) else "before", {}
        for name in model.canonical_names():
            owner, _, leaf = name.rpartition(".")
            spellings[name] = [each + end for each in (owner, *hub_names(owner, norms)) for end in ("", f".{leaf}")]
        names = _matching(self.also_train, spellings, "also_train", "parameter")
        beside = (each for name in names for each in model.get_submodule(name.rpartition(".")[0]).parameters(False))
        # A router that trains also moves its bias, which has no gradient.
        return {*map(model.get_parameter, names), *(each for each in beside if not each.requires_grad)}


def _layers(patterns: list[str] | str, layers: Collection[str], key: str) -> list[str]:
    spellings = {name: [name, f"{name}.weight", *hub_names(name)] for name in layers}
    return _matching(patterns, spellings, key, "linear layer of the blocks", everything="all-linear")


def _matching(
    patterns: list[str] | str, spellings: dict[str, list[str]], key: str, kind: str, everything: str = "*"
) -> list[str]:
    """A pattern fits any spelling of a name, or the end of one."""
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns or [""]:
        whole = "*" if pattern == everything else pattern
        fitting = {
            name
            for name in spellings
            for each in spellings[name]
            if fnmatchcase(each, whole) or fnmatchcase(each, f"*.{whole}")
        }
        if not fitting:
            examples = {*spellings, *(each.rpartition(".")[2] for names in spellings.values() for each in names)}
            raise UserError(
                f"adapter.{key} has the pattern {pattern!r}, which fits no {kind}. The closest names are "
                f"{', '.join(difflib.get_close_matches(pattern, examples, n=3, cutoff=0)) or 'none'}."
            )
        found |= fitting
    return [name for name in spellings if name in found]


@dataclass
class Adapted:
    """What an adapter has made of one model."""

    base_shapes: dict[str, tuple[int, ...]]
    format: Format | None  # of the blocks' matrices
    transposed: dict[str, bool]  # for each of those
    packed: set[str]  # those that may be held as bytes, since only their own layer looks at them
    dropout: float
    read_base: Weight | None = None  # unrounded. Rounding would encode and decode it, only to give the same bytes

    def __post_init__(self) -> None:
        self.own_shapes: dict[str, tuple[int, ...]] = {}  # the updates, and what trains whole

    @property
    def frozen_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the weights that no checkpoint holds."""
        return {name: shape for name, shape in self.base_shapes.items() if name not in self.own_shapes}

    def drawn(self, seed: int, name: str) -> Tensor:
        shape = self.own_shapes[name]
        bound = shape[1] ** -0.5 if name.endswith(DOWN) else 0.0
        return torch.empty(shape).uniform_(-bound, bound, generator=generator_for(seed, name))

    def rounded(self, name: str, value: Tensor) -> Tensor:
        """A base weight as the model computes with it. That is the experiment; whether it is packed is the layout."""
        if self.format is None or name not in self.transposed:
            return value
        return self.format.rounded(value.T).T if self.transposed[name] else self.format.rounded(value)

    def packed_bytes(self, name: str) -> int | None:
        if self.format is None or name not in self.packed:
            return None
        rows, columns = self.base_shapes[name][:: -1 if self.transposed[name] else 1]
        return rows * self.format.row_bytes(columns)

    def pack(self, model: LanguageModel, weight: Weight) -> Weight:
        """Have a meta model, or a stage of it, hold bytes. Returns `weight` for the model as it then is."""
        if (form := self.format) is None:
            return weight
        for path, layer in list[Any](model.named_modules()):
            if size := self.packed_bytes(f"{path}.weight"):
                rows = layer.weight.size(int(is_transposed(layer)))
                layer.weight = nn.Parameter(torch.empty(rows, size // rows, dtype=torch.uint8, device="meta"), False)
                is_adapted = isinstance(layer, LowRank)
                mixin = PackedGroups if isinstance(layer, GroupedLinear) else Packed
                mix_in(mixin, layer, layer.plain_class if is_adapted else None)
                if is_adapted:
                    mix_in(LowRank, layer)
                layer.format = form

        def packed(name: str) -> Tensor:
            if name not in self.packed:
                return weight(name)
            value = (self.read_base or weight)(name)
            return form.encode(value.T if self.transposed[name] else value)

        return packed


def default_match(model: LanguageModel) -> list[str] | str:
    """Every layer whose update the model would compute with, on any hardware."""
    layers, read = block_linears(model), weight_uses(model).read
    return shortest([name for name in layers if name not in read], layers) or "*" if read else "*"


def shortest(chosen: list[str], every: Collection[str]) -> list[str]:
    """Their last words, if those fit no other name."""
    endings = sorted({name.rpartition(".")[2] for name in chosen})
    return endings if {name for name in every if name.rpartition(".")[2] in endings} == set(chosen) else chosen


def _tied_weights(model: LanguageModel) -> set[Tensor]:
    return {model.get_parameter(name) for name, first in model.canonical_names().items() if name != first}
