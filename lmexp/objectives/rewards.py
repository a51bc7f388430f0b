"""The rewards that lmexp ships. Any function from a record and a reply to a number is one too."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lmexp.data import Record
from lmexp.objectives.answers import final_answer, gives


@dataclass
class ExactAnswer:
    """1 if the reply's final answer is the record's."""

    column: str = "answer"

    def __call__(self, record: Mapping[str, Any], text: str) -> float:
        return float(gives(text, self.answer_of(Record("", dict(record)))))

    def answer_of(self, record: Record) -> str:
        """It is refused unless a reply that gives it would earn the reward."""
        fix = "Name the answers' column as objective.reward.column, with a dot for a field inside it."
        given = record.require(self.column, fix)
        if not isinstance(given, str | int | float) or given != given:  # pandas' blank cell is NaN
            raise record.error(f"{self.column} must be text or a number, not {given!r:.40}. {fix}")
        if (answer := final_answer(text := str(given))) is None:
            raise record.error(
                f"no reply could earn the reward, since {self.column} has no final answer: {text[-60:]!r}. Give the "
                "answer alone, or mark it with \\boxed{} or `#### `."
            )
        return answer


class Pattern:
    """1 if the regular expression is found in the reply."""

    def __init__(self, regex: str) -> None:
        try:
            self.regex = re.compile(regex)
        except re.error as error:
            raise ValueError(f"regex={regex!r} is not a regular expression: {error}.") from None

    def __call__(self, record: Mapping[str, Any], text: str) -> float:
        return float(bool(self.regex.search(text)))
