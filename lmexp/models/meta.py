"""Build a model without memory for its parameters, and remember those that its constructor filled with a constant."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

CONSTANTS = "_constructor_constants"  # a module's attribute, so that it survives copies and sharding
LARGEST_BUFFER = 2**28  # elements; anything larger that a constructor leaves empty is a weight
LARGEST_CONSTANT = 2**20  # elements; gains and shifts are far smaller
UNINITIALISED = (torch.empty, torch.empty_like, Tensor.new_empty)


def constructor_constant(owner: nn.Module, leaf: str) -> float | None:
    """The value in every element of this parameter when it was built, if there was one."""
    return vars(owner).get(CONSTANTS, {}).get(leaf)


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Build modules whose parameters take no memory. Buffers stay real, so nothing has to refill them."""
    mode = MetaInit()
    with nn.modules.module.register_module_parameter_registration_hook(mode.to_meta), mode:
        yield


class MetaInit(TorchFunctionMode):
    """Follows what constructors write into their parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.holders: dict[torch.UntypedStorage, list[tuple[nn.Module, str]]] = defaultdict(list)

    def to_meta(self, module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta:
            earlier = self.holders[parameter.untyped_storage()]
            value = constructor_constant(*earlier[0]) if earlier else None
        else:
            value = _constant_in(parameter.detach())
            parameter = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        self.holders[parameter.untyped_storage()].append((module, name))
        vars(module).setdefault(CONSTANTS, {})[name] = value
        return parameter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, target = getattr(func, "__name__", ""), args[0] if args else kwargs.get("tensor")
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")
        if writes and isinstance(target, Tensor) and target.is_meta:
            self._note_write(target, name, [*args, *kwargs.values()][-1])
            if getattr(func, "__module__", None) == nn.init.__name__:
                return target  # drawing into it does nothing, but takes seconds of imports the first time
        if func is torch.empty:  # a layer reserves its weight before registering it, which a capped process may not
            shaped = func(*args, **kwargs | {"device": "meta"})
            if shaped.numel() > LARGEST_BUFFER:
                return shaped
        result = func(*args, **kwargs)
        if func in UNINITIALISED and result.is_floating_point() and result.numel() and not result.is_meta:
            result.detach()[(0,) * result.ndim] = math.nan  # or what the memory held before could pass for a constant
        return result

    def _note_write(self, target: Tensor, operation: str, last_argument: Any) -> None:
        value = {"zero_": 0.0, "fill_": last_argument, "constant_": last_argument}.get(operation)
        is_constant = isinstance(value, int | float) and target.nbytes == target.untyped_storage().nbytes()
        for module, name in self.holders.get(target.untyped_storage(), ()):
            vars(module)[CONSTANTS][name] = value if is_constant else None


def _constant_in(values: Tensor) -> float | None:
    if not 0 < values.numel() <= LARGEST_CONSTANT:
        return None
    first = values[(0,) * values.ndim].item()
    return first if math.isfinite(first) and (values == first).all() else None
