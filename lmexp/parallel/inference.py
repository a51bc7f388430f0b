"""A strategy's passes without gradients: scoring, generating, and looking at activations."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from lmexp.adapters.layers import with_matrices_kept, without_updates
from lmexp.contracts import IGNORED, Batch, Logits, Reply, Sampling, Tokenizer, TokenObjective
from lmexp.models.batching import Budget
from lmexp.models.cache import Cache
from lmexp.models.generate import Runner, generate, logits_at
from lmexp.models.logits import checked
from lmexp.models.mixing import Mixing
from lmexp.monitors.observer import Observer
from lmexp.parallel.dims import ParallelDims
from lmexp.parallel.groups import ProcessGroups
from lmexp.parallel.spec import TrainSpec
from lmexp.parallel.stages import filled_up, forward_through_stages
from lmexp.parallel.train_module import TrainModule

COMPILED_LENGTHS = 4


class Inference:
    module: TrainModule  # which a subclass builds, once it has cut the model to this rank's stage
    teacher: Any
    pp_group: dist.ProcessGroup | None = None  # the one in which the engine sends hidden states; None is the default

    def __init__(self, spec: TrainSpec, dims: ParallelDims) -> None:
        self.spec, self.dims, self.model, self.device = spec, dims, spec.model, spec.hardware.device
        self.groups, self.micro_batch_size = ProcessGroups(dims, self.device), dims.micro_batch_size
        self.hidden_dtype = (dims.param_dtype or spec.precision.compute) if dims.zero_stage else spec.precision.weights
        self.objective = spec.objective

    def score(self, batch: Batch, objective: TokenObjective | None = None) -> Tensor:
        """Rows are scored whole, so context-parallel ranks share them out. Each takes as many, to stay in step."""
        given, batch, cp = batch.targets, batch.to(self.device), self.dims.cp
        rows = len(batch.input_ids)
        own = batch if cp == 1 else filled_up(batch, rows + -rows % cp).split(math.ceil(rows / cp))[self.groups.cp_rank]
        if given.ndim == 2:
            losses = self.evaluate(own, partial(_row_losses, objective))
        else:
            most = max(int((given != IGNORED).any(dim=2).sum(dim=1).max()), 1)
            read = partial(_losses_of_alternatives, objective, own.targets, most)
            losses = self.evaluate(replace(own, targets=own.targets[..., 0]), read)
        scores = torch.zeros(cp, len(own.input_ids), *given.shape[2:], device=self.device)
        if losses is not None and self.groups.tp_rank == 0:
            scores[self.groups.cp_rank] = losses
        return scores.flatten(0, 1)[:rows]

    def length_for(self, tokens: int) -> int:
        """Of rows with at most so many tokens. A pipeline needs one length, a compiler few, and slices equal ones."""
        step, whole = 8 * self.dims.cp * self.dims.tp, self.spec.seq_len
        if self.spec.compile or self.spec.hardware.static_shapes:
            step *= math.ceil(whole / COMPILED_LENGTHS / step)
        return min(tokens + -tokens % step, whole) if len(self.dims.stages) == 1 else whole

    def read_tokens(self, batch: Batch, read: Callable[[Logits], Tensor], at_start: bool = False) -> Tensor:
        parts = []
        with self._uncompiled(), without_updates(self.model) if at_start else nullcontext():
            for rows in batch.split(self.micro_batch_size):
                on_device = rows.to(self.device)
                found = (
                    self.teacher.read(on_device, read) if at_start and self.teacher else self.evaluate(on_device, read)
                )
                found = torch.zeros(rows.targets.shape) if found is None else found.float().cpu()
                parts.append(functional.pad(found, (0, batch.targets.size(1) - found.size(1))))
        values = torch.cat(parts)
        if stages := self.groups.group("pp", host_only=True):
            dist.broadcast(values, group=stages, group_src=stages.size() - 1)
        return values

    def generate(
        self, tokenizer: Tokenizer, prompts: Sequence[Sequence[int]], seeds: Sequence[int], sampling: Sampling
    ) -> list[Reply]:
        kept = (
            with_matrices_kept(self.model) if (room := self.spec.generation) and room.holds_matrices else nullcontext()
        )
        with self._uncompiled(), self._evaluating(), self._with_weights_ready(), kept:
            return generate(ShardedRunner(self), tokenizer, prompts, seeds, sampling)

    @torch.no_grad()
    def evaluate(self, batch: Batch, read: Callable[[Any], Tensor], cache: Cache | None = None) -> Tensor | None:
        """What `read` makes of the logits, on the last stage."""
        with self._evaluating():
            outputs = forward_through_stages(self.module, batch, self.groups, self.pp_group, read=read, cache=cache)
        self.spec.hardware.mark_step()  # or all of an eval's batches would make one graph
        return outputs

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """A change of mode walks all modules, so a generated token finds it made."""
        if was_training := self.module.training:
            self.module.eval()
        try:
            yield
        finally:
            if was_training:
                self.module.train()

    def _with_weights_ready(self) -> AbstractContextManager:
        """For many passes between two updates. Autocast keeps its casts of the weights until its outermost end."""
        return torch.autocast(self.device.type, enabled=False)

    def _uncompiled(self) -> AbstractContextManager:
        return torch.compiler.set_stance("force_eager") if self.spec.compile else nullcontext()

    def _observe_activations(self, observer: Observer, batch: Batch) -> None:
        """In a pass of their own. Hooks in the real one would change a compiled graph, and with it the rounding."""
        with self._uncompiled():
            for each in batch.split(self.micro_batch_size):
                with observer.activations(self.model, each, self.dims.cp * self.dims.tp, self.dims.tp):
                    self.evaluate(each.to(self.device), lambda logits: logits.features)


def _row_losses(objective: TokenObjective | None, logits: Logits) -> Tensor:
    """Plain cross-entropy, whatever terms a model adds to its own loss."""
    losses = logits.map(checked(objective.token_losses))["loss"] if objective else -logits.log_probabilities()
    return losses.sum(dim=1)


def _losses_of_alternatives(objective: TokenObjective | None, targets: Tensor, most: int, logits: Any) -> Tensor:
    """The head runs once for each, so it is given only the `most` places of a row that may have a target."""
    places = (targets == IGNORED).all(dim=2).int().argsort(dim=1, stable=True)[:, :most, None]
    features, targets = (each.take_along_dim(places, dim=1) for each in (logits.features, targets))
    return torch.stack([_row_losses(objective, logits.of(features, each)) for each in targets.unbind(2)], dim=1)


class ShardedRunner(Runner):
    def __init__(self, strategy: Inference) -> None:
        super().__init__(strategy.model, strategy.device)
        self.strategy, self.in_lockstep = strategy, strategy.dims.zero_stage > 0 or strategy.dims.ep > 1
        self.sharing_rows = strategy.groups.group("pp", "cp", "tp", host_only=True)
        self.is_alone = not (self.in_lockstep or self.sharing_rows)
        self.replica = strategy.groups.group("pp", "dp_replicate", "dp_shard", "tp")

    def logits(self, input_ids: Tensor, positions: Tensor | None, cache: Cache | None, at: Any) -> Tensor | None:
        return self.strategy.evaluate(Batch(input_ids, input_ids, positions, 0), partial(logits_at, at), cache)

    def mixing(self, length: int) -> Mixing:
        return self.strategy.spec.findings.while_generating

    def budget(self) -> Budget | None:
        return self.strategy.spec.generation

    def share(self, logits: Tensor | None, length: int) -> Tensor:
        shared = torch.empty(length, self.model.vocab_size) if logits is None else logits.float().cpu().contiguous()
        if self.sharing_rows:
            dist.broadcast(shared, group=self.sharing_rows, group_src=self.sharing_rows.size() - 1)
        return shared

    def agree(self, tokens: list[int]) -> list[int]:
        chosen = torch.tensor(tokens)
        if self.sharing_rows:  # whose last rank is on the last stage
            dist.broadcast(chosen, group=self.sharing_rows, group_src=self.sharing_rows.size() - 1)
        return chosen.tolist()

    def on_any_rank(self, holds: bool) -> bool:
        count = torch.tensor(int(holds))
        if self.replica:
            dist.all_reduce(count, group=self.replica)
        return bool(count)
