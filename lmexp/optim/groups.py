"""Fit any torch optimizer to a model."""

import inspect
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

from lmexp.optim.matrices import Storage, storage_of
from lmexp.shards import is_distributed, local

Factory = partial[Optimizer]

ELEMENTWISE = tuple(
    getattr(torch.optim, name)
    for name in ("ASGD", "Adadelta", "Adagrad", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
)


def parameter_groups(model: nn.Module, decay_norms_and_biases: bool = False) -> list[dict[str, Any]]:
    """The trainable parameters, a tied one once. `matrices` marks the groups that Muon takes."""
    in_blocks = {module for block in model.block_modules() for module in block.modules()}  # type: ignore[operator]
    groups: dict[tuple[Storage | None, bool, Any], list[Tensor]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        path = name.rpartition(".")[0]
        owner = model.get_submodule(path)
        dimensions = len(getattr(parameter, "ds_shape", parameter.shape))  # ZeRO 3 empties its parameters
        norm_or_bias = dimensions < 2 or "norm" in type(owner).__name__.lower()
        is_matrix = owner in in_blocks and dimensions == 2 and not (norm_or_bias or isinstance(owner, nn.Embedding))
        # One fused or foreach kernel cannot span meshes.
        mesh = parameter.device_mesh if is_distributed(parameter) else None  # type: ignore[attr-defined]
        decays = decay_norms_and_biases or not norm_or_bias
        groups[storage_of(model, path) if is_matrix else None, decays, mesh].append(parameter)
    return [
        {"params": parameters, "matrices": matrices} | ({} if decays else {"weight_decay": 0.0})
        for (matrices, decays, _), parameters in groups.items()
    ]


def build_optimizer(model: nn.Module, factory: Factory, decay_norms_and_biases: bool = False) -> Optimizer:
    groups = parameter_groups(model, decay_norms_and_biases)
    if not groups:  # a wholly frozen pipeline stage; torch refuses an empty list but not an empty group
        return factory([{"params": []}])
    fuse = (
        _is_one_of(factory, torch.optim.Adam)
        and "fused" in inspect.signature(factory.func).parameters
        and all(factory.keywords.get(choice) is None for choice in ("fused", "foreach"))
        and has_fused_kernels(groups[0]["params"][0])
    )
    return factory(groups, fused=True) if fuse else factory(groups)


def has_fused_kernels(tensor: Tensor) -> bool:
    return tensor.device.type in _get_fused_kernels_supported_devices()


def set_lr_factor(optimizer: Optimizer, factor: float) -> None:
    """Set every group's rate to `factor` times the one that it was built with."""
    for group in optimizer.param_groups:  # all of them first, since groups may share a tensor
        group.setdefault("initial_lr", float(group["lr"]))
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(group["initial_lr"] * factor)
        else:
            group["lr"] = group["initial_lr"] * factor


def is_elementwise(factory: Factory) -> bool:
    """Whether each entry is updated on its own, so that parameters may be flattened and cut anywhere."""
    return getattr(factory.func, "elementwise", _is_one_of(factory, ELEMENTWISE))


def state_bytes(factory: Factory, model: nn.Module, dtype: torch.dtype) -> int:
    """The size of the optimizer state, scaled up from one step on a small stand-in for each group."""
    total = 0.0
    for group in parameter_groups(model):
        probe = nn.Parameter(torch.ones(64, 256, dtype=dtype))
        probe.grad = torch.ones_like(probe)
        optimizer = factory([{"params": [probe], "matrices": group["matrices"] and Storage()}])
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
        state = [value for value in optimizer.state[probe].values() if isinstance(value, Tensor) and value.ndim]
        share = sum(parameter.numel() for parameter in group["params"]) / probe.numel()
        total += share * sum(local(value).nbytes for value in state)
    return round(total)


def _is_one_of(factory: Factory, classes: type | tuple[type, ...]) -> bool:
    return isinstance(factory.func, type) and issubclass(factory.func, classes)
