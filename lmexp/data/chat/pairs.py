"""Recognise the formats of a preference pair, and mark where its two sides part."""

from collections.abc import Collection, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from lmexp.data.chat.conversations import Conversation, read_row
from lmexp.data.chat.fields import filled, named
from lmexp.data.io.record import Record

SIDES = ("chosen", "rejected")
ASKING = ("instruction", "question", "input")  # columns whose text is a user's message


class TextPair(NamedTuple):
    prompt: str
    sides: list[str]  # each begins with the prompt


def shared_length(*sequences: Sequence[Any]) -> int:
    """Of what they all begin with."""
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda column: all(each == column[0] for each in column), columns))


def is_plain_text(record: Record, ignored: Collection[str] = ()) -> bool:
    columns = filled(named(record.fields, ignored))
    are_strings = all(isinstance(columns.get(name, ""), str) for name in ("prompt", *SIDES))
    asks = "prompt" not in columns and columns.keys() & ASKING
    return are_strings and not asks and not columns.keys() & {"messages", "conversations", "system", "instruction"}


def read_text_pair(record: Record) -> TextPair:
    """Without a `prompt`, it is what both sides begin with, less a space at its end."""
    sides = [record.get(name) for name in _checked_sides(record)]
    if prompt := record.get("prompt"):
        sides = [prompt + side for side in sides]
    elif not (prompt := sides[0][: shared_length(*sides)].removesuffix(" ")) and sides[0] != sides[1]:
        raise record.error(
            f"chosen and rejected begin differently, so the row needs a prompt. It has: {record.columns}."
        )
    record.check_text("".join(sides))
    return TextPair(prompt, sides)


def read_chat_pair(record: Record, ignored: Collection[str] = ()) -> list[Conversation]:
    """In each, the replies to learn are those after the messages that the two have in common."""
    columns = named(record.fields, ignored)
    if "prompt" not in columns and (name := next((name for name in ASKING if name in columns), None)):
        columns["instruction"] = columns.pop(name)
    sides = [read_row(Record(record.where, columns), name, ignored).conversation for name in _checked_sides(record)]
    chosen, rejected = ([message | {"weight": 1} for message in side.messages] for side in sides)
    if chosen == rejected:
        return sides[:1] * 2
    shared = shared_length(chosen, rejected)
    if not shared or [each["role"] for side in (chosen, rejected) for each in side[shared:][:1]] != ["assistant"] * 2:
        raise record.error("chosen and rejected must have the same prompt, and then each a reply by the assistant.")
    context = [message | {"weight": 0} for message in chosen[:shared]]
    return [side._replace(messages=context + own[shared:]) for side, own in zip(sides, (chosen, rejected), strict=True)]


def _checked_sides(record: Record) -> tuple[str, ...]:
    for name in SIDES:
        if record.require(name, "A preference pair needs chosen and rejected.") in (None, []):
            raise record.error(f"{name} is empty. Give the pair both replies, or remove it.")
    return SIDES
