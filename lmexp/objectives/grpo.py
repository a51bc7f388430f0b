"""Group relative policy optimisation: move towards the replies that earn more than the others to the same prompt."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveInt

from lmexp.console import warn_once
from lmexp.contracts import IGNORED, Batch, Dataset, Generator, Logits, Metrics, Offers, Sampling, SavedState, Scorer
from lmexp.data import PromptRow
from lmexp.objectives.base import STARTING_WEIGHTS, Objective, Steps, one_for_each
from lmexp.objectives.grading import BATCH, Graded, Rewards
from lmexp.objectives.rollouts import Columns, NewTokens, as_batch, gathered, lengths_of, means_of, own_share, roll_out
from lmexp.objectives.tools import Tools
from lmexp.objectives.turns import COUNTS, Episode, Turns

if TYPE_CHECKING:
    from torch import Tensor

SMALLEST_DEVIATION = 1e-4
PROMPTS_PER_ROUND = 256  # of validation, for each rank
Seconds = Annotated[float, Field(gt=0, le=1e6)] | None


class Grpo(Objective):
    data_kind = "prompts"
    metric = "val/reward"
    adapter_rate, rate_times_width = 1e-4, 0.004
    dropout = False

    def __init__(
        self,
        reward: Annotated[Callable, Offers((), positional=2, by_name=BATCH)],
        group_size: Annotated[int, Field(ge=2, le=1024)] = 8,
        max_new_tokens: NewTokens = 256,
        scale_rewards: bool = True,
        show_every: PositiveInt = 10,
        rewards: Annotated[dict[str, Callable] | None, Offers((), 2, BATCH, keys_of_each=("weight",))] = None,
        temperature: Annotated[float, Field(ge=1e-3, le=1e3)] = 1.0,
        kl_weight: Annotated[float, Field(ge=0, le=1e6)] = 0.0,
        updates: Annotated[int, Field(gt=0, le=1024)] = 1,
        clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2,
        clip_high: Annotated[float, Field(ge=0, le=1e6)] = 0.2,
        ratio: Literal["token", "sequence"] = "token",
        mask_truncated: bool = False,
        tools: Annotated[dict[str, Callable] | None, Offers((), sys.maxsize, keys_of_each=())] = None,
        max_turns: Annotated[int, Field(gt=0, le=1024)] = 8,
        tool_timeout: Seconds = 30.0,
        grading_timeout: Seconds = 600.0,
    ) -> None:
        self.turns = Turns(Tools(tools, tool_timeout) if tools else None, max_turns)
        self.grading_timeout = grading_timeout
        self.rewards = Rewards(reward, rewards)
        versions = [getattr(each.function, "grading_version", None) for each in self.rewards.each]
        self.grading_version = sum(filter(None, versions)) or None
        self.samples, self.max_new_tokens, self.temperature = group_size, max_new_tokens, temperature
        self.scale_rewards, self.show_every, self.mask_truncated = scale_rewards, show_every, mask_truncated
        self.updates, self.clip_low, self.clip_high, self.ratio = updates, clip_low, clip_high, ratio
        self.kl_weight, self.has_reference = kl_weight, kl_weight > 0
        self.teacher = STARTING_WEIGHTS if self.has_reference else None
        self.held: Columns = {}  # this rank's latest set of replies
        self.shows = False  # whether this step logs replies

    def policy_loss(self, log_p: Tensor, ratio: Tensor, advantages: Tensor) -> Tensor:
        """Each token's loss. `ratio` is its probability over that when it was sampled. `advantages` is `[rows, 1]`."""
        if self.updates == 1:  # the same gradient, since the ratio is 1
            return -advantages * log_p
        return -(ratio * advantages).minimum(ratio.clamp(1 - self.clip_low, 1 + self.clip_high) * advantages)

    def losses(
        self, logits: Logits, advantages: Tensor, sampled: Tensor | None = None, reference: Tensor | None = None
    ) -> Mapping[str, Tensor]:
        temperature = float(self.held["temperature"][0])  # the samples', which a schedule may have left since
        log_p, counts = _at_temperature(temperature, logits), logits.targets != IGNORED
        log_ratio = (log_p - (log_p.detach() if sampled is None else sampled)) * counts
        if self.ratio == "sequence":
            log_ratio = log_ratio.sum(dim=1, keepdim=True) / counts.sum(dim=1, keepdim=True).clamp(min=1)
        ratio, advantages = log_ratio.exp().expand_as(log_p), advantages[:, None]
        values = {"loss": one_for_each(self.policy_loss(log_p, ratio, advantages), log_p, "policy_loss")}
        if sampled is not None:
            too_high, too_low = ratio > 1 + self.clip_high, ratio < 1 - self.clip_low
            values["clipped"] = (too_high & (advantages > 0)) | (too_low & (advantages < 0))
        if reference is not None:
            values["kl"] = (reference - log_p).expm1() - (reference - log_p)
            values["loss"] = values["loss"] + self.kl_weight * values["kl"]
        return {name: each * counts for name, each in values.items()}

    def check(self, dataset: Dataset) -> None:
        splits: Any = dataset.train, dataset.validation
        self.rewards.check(row.record for row in itertools.chain(*splits))
        self.turns.check(dataset.tokenizer, itertools.chain(*splits))

    def start(self, saved: SavedState | None) -> None:
        self.held = own_share(saved, self.policy.strategy.share) if saved else {}

    def state(self) -> Mapping[str, Tensor]:
        return gathered(self.held, self.policy.strategy.share, self.samples) if self.updates > 1 else {}

    def steps(self, steps: Steps, done: int) -> Steps:
        for step in itertools.count(done + 1):
            self.shows, cursor = step == 1 or step % self.show_every == 0, None
            if not (self.held and 0 < step - self.held["step"][0] < self.updates):
                prompts, cursor = next(steps)
                self.held = self.sample_replies(list[Any](prompts.rows), step)
            yield as_batch(self.policy, self.held), cursor

    def inputs(self, batch: Batch) -> Mapping[str, Tensor]:
        import torch

        names = self.held.keys() & {"advantages", "sampled", "reference"}
        rows = list[Any](batch.rows)
        known = {name: torch.tensor(np.array([row.known[name] for row in rows])).float() for name in names}
        return {name: each[:, : batch.targets.size(1)] if each.ndim > 1 else each for name, each in known.items()}

    def report(self) -> Mapping[str, Any]:
        held = self.held
        named = zip(self.rewards.names, held["rewards"].T, strict=False)
        means = {"mean": held["total"], "equal_groups": held["is_equal"], **dict(named)}
        if self.rewards.names:
            means["unscored"] = np.isnan(held["total"])
        counts = means_of({name: held[name] for name in COUNTS if name in held}, "")
        return means_of(means, "rewards/") | lengths_of(held) | counts | (self._shown() if self.shows else {})

    def validate(self, rows: Sequence[Any], score: Scorer, generate: Generator) -> Metrics:
        from torch.distributed import group

        from lmexp.ranks import from_all_ranks, on_one_rank

        (first, stride), found = self.policy.strategy.share, dict[int, Any]()
        sampling = Sampling(self.max_new_tokens, temperature=0, window=self.policy.dataset.seq_len)
        for start in range(0, len(rows), size := PROMPTS_PER_ROUND * stride):
            generate([rows[start].prompt], max_tokens=0)  # it gives no ids, but lets a run stop here
            own = {index: Episode(rows[index]) for index in range(len(rows))[start + first : start + size : stride]}
            self.turns.play(self.policy, list(own.values()), sampling)
            for part in from_all_ranks({index: (self._graded(each), each.counts) for index, each in own.items()}):
                found |= part
        graded, counts = zip(*(found[index] for index in range(len(rows))), strict=True)
        values = on_one_rank(partial(self.rewards, graded, self.samples, self.grading_timeout), group.WORLD)
        named = {f"rewards/{name}": each for name, each in zip(self.rewards.names, values.T, strict=False)}
        means = means_of({"reward": self.rewards.totals(values)} | named | self._counted(counts), "val/")
        return {name: each.value for name, each in means.items()}

    def sample_replies(self, prompts: list[PromptRow], step: int, write: Callable | None = None) -> Columns:
        """A step's replies, graded. `write` stands in for the model, as `Strategy.generate` is called."""
        policy, strategy = self.policy, self.policy.strategy
        replies, held = roll_out(
            policy, prompts, step, self.samples, self.max_new_tokens, self.temperature, self.turns, write
        )
        held |= self._counted([each.counts for each in replies])
        held |= {"step": np.full(len(replies), step), "temperature": np.full(len(replies), float(self.temperature))}
        if self.mask_truncated:
            held["targets"][held["cut_short"]] = IGNORED
            if held["cut_short"].all():
                warn_once("All of a step's replies were cut short, and so masked: raise objective.max_new_tokens.")
        # These are collectives, so they come before the rewards, which may fail on one rank alone.
        read = partial(_at_temperature, self.temperature)
        if self.updates > 1:
            held["sampled"] = strategy.read_tokens(as_batch(policy, held), read).numpy()
        if self.has_reference:
            held["reference"] = strategy.read_tokens(as_batch(policy, held), read, at_start=True).numpy()
        grade = partial(self.rewards, list(map(self._graded, replies)), self.samples, self.grading_timeout)
        held["rewards"] = np.ascontiguousarray(strategy.once(grade))
        held["total"] = self.rewards.totals(held["rewards"])
        if np.isnan(held["total"]).all():
            warn_once("Every reward has returned None for all of a step's replies, which so teach nothing.")
        totals = np.ma.masked_invalid(held["total"].reshape(-1, self.samples))
        are_equal = (totals.min(axis=1) == totals.max(axis=1)).filled(True)[:, None]
        advantages = totals - totals.mean(axis=1, keepdims=True)
        if self.scale_rewards:
            advantages /= totals.std(axis=1, ddof=1, keepdims=True) + SMALLEST_DEVIATION
        held["advantages"] = np.where(are_equal, 0, advantages.filled(0)).flatten()
        held["is_equal"] = are_equal.repeat(self.samples)
        return held

    def _shown(self) -> dict[str, str]:
        """Of the first prompt."""
        held, decode = self.held, self.policy.dataset.tokenizer.decode
        totals, starts = np.ma.masked_invalid(held["total"][: self.samples]), held["start"]
        ends = held["tokens"] - ~held["cut_short"]  # before any stop token
        ranked = {"best_reply": totals.argmax(), "worst_reply": totals.argmin()}
        ids = {name: held["input_ids"][row, starts[row] : ends[row]] for name, row in ranked.items()}
        ids["prompt"] = held["input_ids"][0, : starts[0]]
        return {f"samples/{name}": decode(each.tolist()) for name, each in ids.items()}

    def _counted(self, counts: Sequence[Mapping[str, int]]) -> Columns:
        return {name: np.array([each[name] for each in counts], float) for name in COUNTS if self.turns.tools}

    def _graded(self, reply: Episode) -> Graded:
        row = reply.row
        return Graded(row.record, row.asked, reply.text, reply.ids, reply.opens_reasoning, reply.messages)


def _at_temperature(temperature: float, logits: Logits) -> Tensor:
    from torch.nn import functional

    def of_chunk(logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"log_p": -functional.cross_entropy(logits / temperature, targets, reduction="none")}

    return logits.log_probabilities() if temperature == 1 else logits.map(of_chunk)["log_p"]
