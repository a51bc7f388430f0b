"""Show one step to the monitors that are due, and keep this rank's part of their statistics."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lmexp.contracts import IGNORED, Batch
from lmexp.errors import UserError
from lmexp.models import Context, LanguageModel
from lmexp.monitors.base import Monitor, overriding
from lmexp.monitors.statistics import Statistic
from lmexp.shards import is_distributed, local_values

QUERY_CHUNK = 128  # whose attention logits exist at once


class Observer:
    """`copies` is always the number of ranks that are shown the same values."""

    def __init__(self, monitors: list[Monitor]) -> None:
        self.monitors = monitors
        self.statistics: dict[str, Statistic] = {}
        self.before: dict[str, Tensor] = {}

    @property
    def needs_activations(self) -> bool:
        return bool(overriding(self.monitors, Monitor.activation, Monitor.attention))

    def gradients(self, weights: Mapping[str, Tensor], loss_scale: float, copies: Mapping[str, int]) -> None:
        for name, weight in weights.items() if overriding(self.monitors, Monitor.gradient) else ():
            if weight.grad is not None:
                self._show(Monitor.gradient, name, copies[name], local_values(weight.grad) / loss_scale)

    def before_update(self, weights: Mapping[str, Tensor]) -> None:
        """The earlier weights wait in host memory."""
        for name, weight in weights.items() if overriding(self.monitors, Monitor.weight) else ():
            if weight.requires_grad:
                self.before[name] = local_values(weight).to("cpu", copy=True)

    def after_update(self, weights: Mapping[str, Tensor], copies: Mapping[str, int]) -> None:
        while self.before:
            name, earlier = self.before.popitem()
            now = local_values(weights[name])
            self._show(Monitor.weight, name, copies[name], now, now - earlier.to(now.device))

    @contextmanager
    def activations(self, model: LanguageModel, batch: Batch, copies: int, tp: int) -> Iterator[None]:
        """Around a forward pass of `batch`."""
        real, names = _real_tokens(batch), {module: name for name, module in model.named_modules()}

        def show_output(block: nn.Module, inputs: Any, output: Any) -> None:
            if len(tokens := model.real_tokens(output if isinstance(output, Tensor) else output[0], real)):
                self._show(Monitor.activation, names[block], copies, tokens.float())

        with ExitStack() as hooks:
            for block in model.block_modules():
                hooks.enter_context(block.register_forward_hook(show_output))
                if overriding(self.monitors, Monitor.attention):
                    hooks.enter_context(
                        block.register_forward_pre_hook(partial(self._context, names[block], real, copies, tp))
                    )
            yield

    def _context(self, name: str, real: Tensor, copies: int, tp: int, block: nn.Module, inputs: tuple) -> None:
        if len(inputs) != 2 or not isinstance(context := inputs[1], Context):
            return
        splits_heads = any(map(is_distributed, dict(block.named_children()).get("attention", block).parameters()))

        def observe(q: Tensor, k: Tensor, modifier: Any) -> None:
            seen = context.visible & real.to(q.device)[:, None, :, None]
            keys = k.float().repeat_interleave(q.size(1) // k.size(1), dim=1).mT * q.size(-1) ** -0.5
            with torch.autocast(q.device.type, enabled=False):
                for queries in (slice(start, start + QUERY_CHUNK) for start in range(0, q.size(2), QUERY_CHUNK)):
                    scores = q[:, :, queries].float() @ keys
                    logits = (modifier(scores, queries) if modifier else scores).masked_select(seen[:, :, queries])
                    self._show(Monitor.attention, name, copies // tp if splits_heads else copies, logits)

        context.observe = observe  # which is this block's alone

    def _show(self, method: Callable, name: str, copies: int, *tensors: Tensor) -> None:
        for monitor in overriding(self.monitors, method):
            found = getattr(monitor, method.__name__)(name, *(each.clone() for each in tensors))
            if not (isinstance(found, Mapping) and all(isinstance(each, Statistic) for each in found.values())):
                raise UserError(
                    f"{type(monitor).__name__}.{method.__name__} sees only one rank's part of a tensor, so it must "
                    "return a dictionary of statistics that can be merged, such as lmexp.monitors.mean(values)."
                )
            for key, each in found.items():
                own, earlier = each.shared_by(copies), self.statistics.get(f"{key}/{name}")
                self.statistics[f"{key}/{name}"] = earlier.merged(own) if earlier else own

    def rehearse(self) -> None:
        """On made-up values, so that a monitor fails before launch."""
        values = torch.ones(2, 2)
        for method in (Monitor.gradient, Monitor.activation, Monitor.attention):
            self._show(method, "blocks.0", 1, values)
        self._show(Monitor.weight, "blocks.0", 1, values, values)


def _real_tokens(batch: Batch) -> Tensor:
    """All but the padding: the zeros without a target with which a row ends."""
    padding = (batch.input_ids == 0) & (batch.targets == IGNORED)
    return ~padding.flip(1).cummin(dim=1).values.flip(1)
