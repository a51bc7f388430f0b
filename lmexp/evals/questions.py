"""The benchmarks' record formats, and the prompt that each record becomes."""

import re
from typing import NamedTuple

from pydantic import BaseModel, Field, ValidationError

from lmexp.data import Record


class Question(NamedTuple):
    context: str
    choices: list[str]  # each follows the context after one space
    answer: int


class Fields(BaseModel, coerce_numbers_to_str=True):
    """The fields that a benchmark needs. Others are ignored."""

    @classmethod
    def read(cls, record: Record) -> Question:
        fixes = {"label": "If the labels are in a file of their own, name it as this eval's `labels`."}
        try:
            question = cls(
                **{name: record.require(name, fixes.get(name, "")) for name in cls.model_fields}
            ).as_question()
        except ValidationError as error:
            fault = error.errors()[0]
            field = ".".join(map(str, fault["loc"]))
            raise record.error(f"{field} is {fault['input']!r:.60}. {fault['msg']}.") from None
        except ValueError as error:
            raise record.error(f"{error}.") from None
        if not "".join(question.choices).strip():
            raise record.error("every choice is empty.")
        return question

    def as_question(self) -> Question:
        """Raises ValueError, with the cause, if the fields do not fit together."""
        raise NotImplementedError


class HellaSwagFields(Fields):
    activity_label: str
    ctx_a: str
    ctx_b: str | None
    endings: list[str] = Field(min_length=2)
    label: int

    def as_question(self) -> Question:
        context = f"{self.activity_label}: {self.ctx_a} {(self.ctx_b or '').capitalize()}"
        return _numbered(_clean(context), [_clean(ending) for ending in self.endings], self.label)


class ArcChoices(BaseModel, coerce_numbers_to_str=True):
    text: list[str] = Field(min_length=2)
    label: list[str]


class ArcFields(Fields):
    question: str
    choices: ArcChoices
    answerKey: str

    def as_question(self) -> Question:
        labels, texts = self.choices.label, self.choices.text
        if len(labels) != len(texts):
            raise ValueError(f"choices has {len(texts)} texts and {len(labels)} labels")
        keys, key = [label.strip().upper() for label in labels], self.answerKey.strip().upper()
        if keys.count(key) != 1:
            raise ValueError(f"answerKey {self.answerKey!r} must be exactly one of the labels {labels}")
        return Question(_prompt(self.question), texts, keys.index(key))


class PiqaFields(Fields):
    goal: str
    sol1: str
    sol2: str
    label: int

    def as_question(self) -> Question:
        return _numbered(_prompt(self.goal), [self.sol1, self.sol2], self.label)


def _numbered(context: str, choices: list[str], label: int) -> Question:
    if not 0 <= label < len(choices):
        raise ValueError(f"label is {label}, and must be from 0 to {len(choices) - 1}")
    return Question(context, choices, label)


def _prompt(question: str) -> str:
    if not question.strip():
        raise ValueError("the question is empty")
    return f"Question: {question}\nAnswer:"


def _clean(text: str) -> str:
    """Remove the markup of HellaSwag's WikiHow rows."""
    sentences = text.strip().replace(" [title]", ". ")
    return re.sub(r"\[[^\]\n]*\]", "", sentences).replace("  ", " ")
