"""The optimizer's side of an engine: whole parameters under ZeRO 0, flat partitions under ZeRO 1 to 3."""

import math
from collections.abc import Callable
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lmexp.optim import set_lr_factor
from lmexp.optim.groups import Group
from lmexp.parallel.deepspeed.fragment_optimizer import FragmentOptimizer
from lmexp.parallel.deepspeed.partitions import Partitions
from lmexp.parallel.deepspeed.reductions import OrderedReductions
from lmexp.parallel.gradients.reducer import clip_factor, squared_norm
from lmexp.parallel.gradients.unused import UsedParameters
from lmexp.parallel.micro_step import seed_update
from lmexp.parallel.optimizer_state import NamedOptimizerState
from lmexp.parallel.spec import TrainSpec


class WholeUpdate:
    """The engine's optimizer under ZeRO 0, where DeepSpeed reports no norm and skips no bad step."""

    def __init__(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        config: dict[str, Any],
        parameters: dict[str, nn.Parameter],
        spec: TrainSpec,
        used: UsedParameters,
        stages: dist.ProcessGroup | None,
    ) -> None:
        self.optimizer, self.parameters, self.spec, self.stages = optimizer, parameters, spec, stages
        self.param_groups, self.used = optimizer.param_groups, used
        self.engine = deepspeed.initialize(model=module, optimizer=lambda _: self, config=config)[0]
        state = NamedOptimizerState(optimizer, parameters)
        self.entries, self.load = state.entries, state.load

    def prepare(self, step: int, lr_factor: float, loss_scale: float) -> float:
        """Returns what the caller has to multiply the loss by."""
        self.step_number, self.loss_scale = step, loss_scale
        set_lr_factor(self.optimizer, lr_factor)
        return loss_scale

    def step(self) -> None:
        """The engine calls this once the gradients are reduced."""
        for name in _unused_on_all_ranks(self.used) & self.parameters.keys():
            self.parameters[name].grad = None
        gradients = [each.grad for each in self.parameters.values() if each.grad is not None]
        squared = squared_norm(gradients, torch.ones((), device=self.engine.device))
        if self.stages:
            dist.all_reduce(squared, group=self.stages)
        self.grad_norm = math.sqrt(squared.item()) / self.loss_scale
        if math.isfinite(self.grad_norm):
            if (factor := clip_factor(self.grad_norm, self.spec.clip_norm) / self.loss_scale) != 1:
                torch._foreach_mul_(gradients, factor)
            seed_update(self.spec, self.step_number)
            self.optimizer.step()

    def weights(self) -> dict[str, Tensor]:
        return dict(self.parameters)


class ShardedUpdate:
    """DeepSpeed's ZeRO optimizer, which scales the loss, clips, and skips a bad step by itself.

    It sees one group, so that all pipeline stages make the same collectives. The real groups lie behind it.
    """

    def __init__(
        self,
        module: nn.Module,
        param_groups: list[Group],
        config: dict[str, Any],
        parameters: dict[str, nn.Parameter],
        spec: TrainSpec,
        used: UsedParameters,
    ) -> None:
        trained = [parameter for parameter in parameters.values() if parameter.requires_grad]
        delegate = _Delegate(trained, lambda: self.fragments.step(self.unused))
        self.engine, self.zero, *_ = deepspeed.initialize(model=module, optimizer=delegate, config=config)
        OrderedReductions(self.zero, spec.model, trained, self.engine.zero_optimization_stage())
        self.partitions = Partitions(self.zero, parameters)
        self.fragments = FragmentOptimizer(self.partitions, param_groups, spec.optimizer)
        self.entries, self.load = self.fragments.entries, self.fragments.load
        self.used, self.unused = used, set[str]()
        self.zero_step, self.zero.step = self.zero.step, self._step

    def prepare(self, step: int, lr_factor: float, loss_scale: float) -> float:
        set_lr_factor(self.fragments.optimizer, lr_factor)
        self.zero.override_loss_scale(loss_scale)
        return 1.0

    @property
    def grad_norm(self) -> float:
        return math.inf if self.zero.overflow else float(self.engine.get_global_grad_norm())

    def weights(self) -> dict[str, Tensor]:
        return self.partitions.weights()

    def _step(self) -> None:
        self.unused = _unused_on_all_ranks(self.used)
        self.zero_step()


class _Delegate(Optimizer):
    def __init__(self, parameters: list[nn.Parameter], update: Callable[[], None]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self.update = update

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self.update()


def _unused_on_all_ranks(used: UsedParameters) -> set[str]:
    """Between the hosts, and before the norm is read, while the devices are still busy."""
    flags = used.take_flags()
    dist.all_reduce(flags)
    return used.unused(flags.tolist())
