"""Distillation: match a teacher's distribution over each next token."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from lmexp.contracts import Batch, Logits, Tokenizer
from lmexp.objectives.base import Objective, Steps
from lmexp.objectives.rollouts import NewTokens, as_batch, lengths_of, roll_out

if TYPE_CHECKING:
    from torch import Tensor


class Distill(Objective):
    def __init__(
        self,
        tokenizer: Tokenizer,
        teacher: str,
        weight: Annotated[float, Field(ge=0, le=1)] = 0.5,
        temperature: Annotated[float, Field(ge=1e-3, le=1e3)] = 1.0,
        direction: Literal["forward", "reverse"] = "forward",
        on_policy: bool = False,
        max_new_tokens: NewTokens = 256,
    ) -> None:
        if on_policy and weight != 1:
            raise ValueError("on_policy=true has no targets for cross-entropy but the model's own: set weight=1.")
        if on_policy:
            self.data_kind, self.metric, self.samples, self.dropout = "prompts", "train/kl", 1, False
            vars(self)["steps"] = self._on_policy
        self.max_new_tokens, self.logged = max_new_tokens, dict[str, Any]()
        self.teacher, self.weight, self.temperature, self.direction = teacher, weight, temperature, direction
        self.vocab_size = tokenizer.vocab_size  # either model may have more rows, which are no tokens

    def report(self) -> Mapping[str, Any]:
        return self.logged

    def _on_policy(self, steps: Steps, done: int) -> Steps:
        for step, (batch, cursor) in enumerate(steps, done + 1):
            _, columns = roll_out(self.policy, list[Any](batch.rows), step, 1, self.max_new_tokens, temperature=1.0)
            self.logged = lengths_of(columns)
            yield as_batch(self.policy, columns), cursor

    def inputs(self, batch: Batch) -> Mapping[str, Tensor]:
        return {"taught": self.policy.teacher.last_hidden(batch)}

    def losses(self, logits: Logits, taught: Tensor) -> Mapping[str, Tensor]:
        return logits.map(self._token_losses, taught)

    def _token_losses(self, logits: Tensor, targets: Tensor, taught: Tensor) -> dict[str, Tensor]:
        from torch.nn import functional

        ours, theirs = (
            (each[:, : self.vocab_size].float() / self.temperature).log_softmax(dim=1)
            for each in (logits, self.policy.teacher.project(taught))
        )
        first, second = (theirs, ours) if self.direction == "forward" else (ours, theirs)
        kl = (first.exp() * (first - second)).sum(dim=1)
        cross_entropy = functional.cross_entropy(logits, targets, reduction="none")
        loss = (1 - self.weight) * cross_entropy + self.weight * self.temperature**2 * kl
        return {"loss": loss, "cross_entropy": cross_entropy, "kl": kl}
