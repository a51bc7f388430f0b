"""The rewards that lmexp ships. Any function from a record and a reply to a number is one too."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from lmexp.data import Record
from lmexp.objectives.answers import final_answer, gives, is_text

OWN_REWARD = "To grade replies in another way, name a function of your own as objective.reward._target_."


@dataclass
class ExactAnswer:
    """1 if the reply's final answer is the record's."""

    column: str = "answer"
    grading_version: ClassVar[int] = 1  # raised when the same reply comes to earn otherwise, so that no run resumes

    def __call__(self, record: Mapping[str, Any], text: str) -> float:
        return float(any(gives(text, answer) for answer in self.answers_of(Record("", dict(record)))))

    def answers_of(self, record: Record) -> list[str]:
        """The answer and its aliases. They are refused unless a reply that gives one would rightly earn the reward."""
        fix = "Name the answers' column as objective.reward.column, with a dot for a field inside it."
        given = record.require(self.column, fix)
        aliases = given if isinstance(given, list) and given else [given]
        if not all(isinstance(each, str | int | float) and each == each for each in aliases):  # pandas' blank is NaN
            fix = f"{fix} {OWN_REWARD}" if isinstance(aliases[0], dict) else "Fill it in, or remove the row."
            raise record.error(f"{self.column} must be text or a number, or a list of them, not {given!r:.40}. {fix}")
        if not (answers := [answer for each in aliases if (answer := final_answer(str(each)))]):
            raise record.error(
                f"no reply could earn the reward, since {self.column} has no final answer: {str(given)[-60:]!r}. Give "
                f"the answer alone, or mark it with \\boxed{{}} or `#### `. {OWN_REWARD}"
            )
        values = [each for each in answers if len(each) == 1 or not is_text(each)]
        if not all(gives(each, values[0]) for each in values[1:]):
            raise record.error(
                f"a list holds aliases of one answer, and the values in {self.column} differ: {given!r:.60}. If a "
                f'reply must give them all, write them as one text, such as "1, 2". {OWN_REWARD}'
            )
        return answers


class Pattern:
    """1 if the regular expression is found in the reply."""

    def __init__(self, regex: str) -> None:
        try:
            self.regex = re.compile(regex)
        except re.error as error:
            raise ValueError(f"regex={regex!r} is not a regular expression: {error}.") from None

    def __call__(self, record: Mapping[str, Any], text: str) -> float:
        return float(bool(self.regex.search(text)))
