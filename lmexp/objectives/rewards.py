"""The rewards that lmexp ships. Any function from a record and a reply to a number is one too."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from lmexp.answers import final_answer, normalised
from lmexp.data import Record

NUMBER = re.compile(r"(?<![\d)])-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d{1,3})?")


@dataclass
class ExactAnswer:
    """1 for the record's answer. If that is a number, the reply's is the one after `#### `, or else its last."""

    column: str = "answer"

    def __call__(self, record: Mapping[str, Any], text: str) -> float:
        answer = self.answer_of(Record("", dict(record)))
        if not NUMBER.fullmatch(answer):
            return float(answer == normalised(text))
        _, mark, after = text.partition("#### ")
        found = NUMBER.findall(after)[:1] if mark else NUMBER.findall(text)[-1:]
        return float([Decimal(each.replace(",", "")) for each in found] == [Decimal(answer)])

    def answer_of(self, record: Record) -> str:
        answer = record.require(self.column, "Name the answers' column as objective.reward.column.")
        if not isinstance(answer, str | int | float) or not (final := final_answer(str(answer))):
            raise record.error(f"{self.column} must be text or a number, not {answer!r:.40}.")
        return final


class Pattern:
    """1 if the regular expression is found in the reply."""

    def __init__(self, regex: str) -> None:
        try:
            self.regex = re.compile(regex)
        except re.error as error:
            raise ValueError(f"regex={regex!r} is not a regular expression: {error}.") from None

    def __call__(self, record: Mapping[str, Any], text: str) -> float:
        return float(bool(self.regex.search(text)))
