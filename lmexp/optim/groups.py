"""Fit any torch optimizer to a model."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

from lmexp.contracts import DeclaresElementwise
from lmexp.optim.matrices import WeightLayout, weight_layout
from lmexp.shards import local, mesh_of

Factory = partial[Optimizer]
Group = dict[str, Any]

ELEMENTWISE = tuple(
    getattr(torch.optim, name)
    for name in ("ASGD", "Adadelta", "Adagrad", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
)


def named_groups(model: nn.Module, decay_norms_and_biases: bool = False) -> list[Group]:
    """`parameter_groups` with names for `params`. Taken from the whole model, they are the same under any layout."""
    in_blocks = {module for block in model.block_modules() for module in block.modules()}  # type: ignore[operator]
    groups: dict[tuple[WeightLayout | None, bool], list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        path = name.rpartition(".")[0]
        owner = model.get_submodule(path)
        norm_or_bias = model.is_norm_or_bias(name)  # type: ignore[operator]
        is_matrix = owner in in_blocks and parameter.ndim == 2 and not (norm_or_bias or isinstance(owner, nn.Embedding))
        groups[weight_layout(model, path) if is_matrix else None, decay_norms_and_biases or not norm_or_bias].append(
            name
        )
    return [
        {"params": names, "matrices": matrices} | ({} if decays else {"weight_decay": 0.0})
        for (matrices, decays), names in groups.items()
    ]


def parameter_groups(model: nn.Module, decay_norms_and_biases: bool = False) -> list[Group]:
    """The trainable parameters, a tied one once. `matrices` marks the groups that Muon takes."""
    return _split_by_mesh(_bind(named_groups(model, decay_norms_and_biases), dict(model.named_parameters())))


def build_optimizer(model: nn.Module, factory: Factory, decay_norms_and_biases: bool = False) -> Optimizer:
    return optimizer_for(dict(model.named_parameters()), named_groups(model, decay_norms_and_biases), factory)


def optimizer_for(weights: Mapping[str, Tensor], named: list[Group], factory: Factory) -> Optimizer:
    """Over the part of a model that a rank updates. A group keeps its place even if none of it is here."""
    groups = _bind(named, weights) or [{"params": []}]  # torch refuses an empty list but not an empty group
    fuse = (
        _is_one_of(factory, torch.optim.Adam)
        and "fused" in inspect.signature(factory.func).parameters
        and all(factory.keywords.get(choice) is None for choice in ("fused", "foreach"))
        and all(map(has_fused_kernels, weights.values()))
    )
    optimizer = factory(groups, fused=True) if fuse else factory(groups)
    optimizer.param_groups[:] = _split_by_mesh(optimizer.param_groups)
    return optimizer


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
    kind = factory.func
    return kind.elementwise if isinstance(kind, DeclaresElementwise) else _is_one_of(factory, ELEMENTWISE)


def state_bytes(factory: Factory, model: nn.Module, dtype: torch.dtype) -> int:
    """The size of the optimizer state, scaled up from one step on a small stand-in for each group."""
    total = 0.0
    for group in parameter_groups(model):
        probe = nn.Parameter(torch.ones(64, 256, dtype=dtype))
        probe.grad = torch.ones_like(probe)
        optimizer = factory([{"params": [probe], "matrices": group["matrices"] and WeightLayout()}])
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
        state = [value for value in optimizer.state[probe].values() if isinstance(value, Tensor) and value.ndim]
        share = sum(parameter.numel() for parameter in group["params"]) / probe.numel()
        total += share * sum(local(value).nbytes for value in state)
    return round(total)


def _bind(named: list[Group], weights: Mapping[str, Tensor]) -> list[Group]:
    return [group | {"params": [weights[name] for name in group["params"] if name in weights]} for group in named]


def _split_by_mesh(groups: list[Group]) -> list[Group]:
    split: list[Group] = []
    for group in groups:
        by_mesh = defaultdict(list)
        for parameter in group["params"]:
            by_mesh[mesh_of(parameter)].append(parameter)
        split += [group | {"params": part} for part in by_mesh.values()] if len(by_mesh) > 1 else [group]
    return split


def _is_one_of(factory: Factory, classes: type | tuple[type, ...]) -> bool:
    return isinstance(factory.func, type) and issubclass(factory.func, classes)
