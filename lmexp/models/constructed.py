"""The values that a constructor gives its parameters, found by running it again with memory for a few of them."""

import itertools
import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from lmexp.contracts import derive_seed
from lmexp.errors import UserError
from lmexp.models.base import LanguageModel, Piece
from lmexp.models.decoder import Decoder
from lmexp.models.meta import (
    PRODUCTS,
    UNINITIALISED,
    MetaInit,
    called_by_torch_layer,
    constructor_constant,
    is_uninitialised,
    seeded,
    set_on_purpose,
    written_by,
)

Default = Callable[[str], Tensor]
"""A parameter's value where nothing is set on purpose."""


def constructed_values(
    piece: Piece, shapes: dict[str, tuple[int, ...]], buffers: dict[str, Tensor], default: Default, seed: int
) -> dict[str, Tensor]:
    """Of the parameters in `shapes`. torch's linear layers start from `default`, which the constructor may change.

    A weight may be made from one of the model's random `buffers`, such as a mask, which must then be drawn alike.
    """

    def has_other_buffers(module: nn.Module) -> bool:
        own = {name: each for name, each in module.named_buffers() if name in buffers and piece.seed is not None}
        return not all(each.equal(buffers[name]) for name, each in own.items())

    with seeded(seed), (rehearsal := MetaInit()).watching():
        module = piece.build()
    names = {weight: name for name, weight in module.named_parameters()}
    wanted = {name for weight, name in names.items() if shapes.get(name) == weight.shape}
    real = RealInit([names.get(each) for each in rehearsal.registered], wanted, default, seed)
    with seeded(piece.seed or 0 if has_other_buffers(module) else seed), real.watching():
        module = piece.build()
    if has_other_buffers(module):
        raise UserError(
            f"A buffer under {piece.prefix}* differs in each build: draw it from a generator with a fixed seed."
        )
    values = {name: module.get_parameter(name).detach().float() for name in wanted}
    return {
        name: each.where(~unset, default(name)) if (unset := each.isnan()).any() else each
        for name, each in values.items()
    }


class RealInit(MetaInit):
    """A parameter has no name yet when it is registered, so it is known by its place in an earlier build."""

    def __init__(self, names: list[str | None], wanted: Collection[str], default: Default, seed: int) -> None:
        super().__init__()
        self.seeds = (derive_seed(seed, count) for count in itertools.count())
        self.parameters: set[torch.UntypedStorage] = set()
        self.names, self.wanted, self.default = iter(names), wanted, default
        self.drawn: set[torch.UntypedStorage] = set()

    def register(self, module: nn.Module, leaf: str, parameter: nn.Parameter) -> Any:
        name = next(self.names, None)
        if name is not None and name not in self.wanted:
            return super().register(module, leaf, parameter)
        if name is not None and isinstance(module, PRODUCTS) and is_uninitialised(parameter):
            parameter.data = self.default(name).to(parameter.dtype)
            self.drawn.add(parameter.untyped_storage())
        self.parameters.add(parameter.untyped_storage())
        return parameter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = written_by(func, args, kwargs or {})
        if target is not None and target.untyped_storage() in self.drawn and called_by_torch_layer():
            return target
        if target is not None and target.untyped_storage() in self.parameters:
            with seeded(next(self.seeds)):  # a draw on the meta device does not move the generator, so this may not
                return func(*args, **kwargs or {})
        if func in UNINITIALISED:
            empty = func(*args, **kwargs or {})
            # A torch layer fills all of it. Other code may fill a part, and the rest must then be found.
            marked = (
                empty.detach().as_strided([min(empty.numel(), 1)], [1]) if called_by_torch_layer() else empty.detach()
            )
            if empty.is_floating_point():
                marked.fill_(math.nan)
            return empty
        return super().__torch_function__(func, types, args, kwargs)


def names_set_on_purpose(model: LanguageModel) -> list[str]:
    """The parameters that have to start as the model's constructor sets them, and not by `initial_weight`."""
    inherited = Decoder.initial_weight if isinstance(model, Decoder) else LanguageModel.initial_weight

    def is_kept(name: str) -> bool:
        path, _, leaf = name.rpartition(".")
        owner = model.get_submodule(path)
        has_no_rule = isinstance(owner, nn.RNNBase | nn.RNNCellBase) and leaf.startswith("bias_")
        if not (set_on_purpose(owner, leaf) or has_no_rule):
            return False
        constant, has_own_rule = constructor_constant(owner, leaf), type(model).initial_weight is not inherited
        if (constant is None and not has_own_rule) or (
            value := _drawn(type(model).initial_weight, model, name)
        ) is None:
            return True
        if has_own_rule and ((usual := _drawn(inherited, model, name)) is None or not value.equal(usual)):
            return False  # it has the last word, wherever it says something else than the inherited one
        # Where both agree, nothing has to be built. A single number may have been drawn, though.
        return constant is None or value.numel() == 1 or not (value == constant).all()

    return [name for name, _ in model.named_parameters() if is_kept(name)]


def _drawn(rule: Callable[..., Tensor], model: LanguageModel, name: str) -> Tensor | None:
    try:
        return rule(model, name, torch.Generator().manual_seed(0))
    except UserError:
        return None
