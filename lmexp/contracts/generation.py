"""Prompts, how to sample, and replies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from lmexp.errors import UserError


@dataclass
class Sampling:
    max_tokens: int = 200
    temperature: float = 0.8  # 0 takes the likeliest token
    top_k: int | None = 50  # None or 0 is every token
    top_p: float = 1.0
    stop: Sequence[str] = ()  # a reply ends before the first of these
    seed: int = 0
    window: int | None = None  # the tokens that the model looks back over; None is its own context

    def __post_init__(self) -> None:
        self.stop = [self.stop] if isinstance(self.stop, str) else list(self.stop)
        if not 0 < self.top_p <= 1:
            raise UserError(f"Top-p must be above 0 and at most 1, and is {self.top_p}.")
        if not min(self.temperature, self.max_tokens, self.top_k or 0) >= 0:
            raise UserError("The temperature, the number of tokens and top-k may not be negative.")
        if "" in self.stop:
            raise UserError("A stop string may not be empty.")


class Reply(NamedTuple):
    ids: list[int]  # as sampled, with the token that stopped it
    text: str  # without that token, or the stop string
    stopped: bool  # False if it was cut at `max_tokens`


Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
"""Text to continue, messages to reply to, or token ids."""


class Generator(Protocol):
    def __call__(self, prompts: Sequence[Prompt], **sampling: Any) -> list[str]:
        """Takes the fields of `Sampling`. Every rank passes all the prompts and gets all the replies."""
