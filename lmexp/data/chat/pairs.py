"""Recognise the formats of a preference pair, and mark where its two sides part."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from lmexp.data.chat.conversations import (
    SETTINGS,
    ChatRow,
    as_context,
    as_turns,
    check_task_is_whole,
    columns_of,
    is_blank,
    row_of,
    the_rest,
)
from lmexp.data.chat.fields import filled
from lmexp.data.chat.template import shared_length
from lmexp.data.io.record import Record

SIDES = {"chosen": "preferred_output", "rejected": "non_preferred_output"}  # and OpenAI's names for them
ASKING = ("instruction", "question", "input")  # columns whose text is a user's message
SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")  # as in Anthropic's HH
NO_PROMPT = "the prompt is empty. Fill it in, or remove the row."


class TextPair(NamedTuple):
    prompt: str
    replies: list[str]
    wanted: bool  # these two as in `ChatRow`
    unused_columns: list[str]


def pair_columns(record: Record, ignored: Collection[str]) -> dict[str, Any]:
    columns = columns_of(record, ignored, for_sides=True)
    for name, theirs in SIDES.items():
        if name not in columns and theirs in columns:
            columns[name] = columns.pop(theirs)
        if columns.get(name, []) == []:
            record.require(theirs if record.get(theirs, ...) is not ... else name, "A pair needs chosen and rejected.")
            raise record.error(f"{name} is empty. Give the pair both replies, or remove it.")
    if "prompt" not in ignored and record.get("prompt", ...) is None and not columns.keys() & ASKING:
        columns["prompt"] = ""  # a null is a blank cell too
    if "prompt" not in columns and (asking := next((name for name in ASKING if name in columns), None)):
        columns["instruction"] = columns.pop(asking)
    return columns


def is_plain_text(columns: dict[str, Any]) -> bool:
    are_strings = all(isinstance(columns.get(name, ""), str) for name in ("prompt", *SIDES))
    is_chat = filled(columns).keys() & {"messages", "conversations", "instruction", *SETTINGS}
    return are_strings and not is_chat and ("prompt" in columns or "instruction" not in columns)


def read_text_pair(record: Record, columns: dict[str, Any]) -> TextPair:
    """Without a column for the prompt, it is what both sides begin with, less a space at its end."""
    replies, prompt = [columns.pop(name) for name in SIDES], columns.pop("prompt", None)
    if prompt is None:
        if not (prompt := replies[0][: shared_length(*replies)].removesuffix(" ")) and replies[0] != replies[1]:
            raise record.error(
                f"chosen and rejected begin differently, so the row needs a prompt. It has: {record.columns}."
            )
        replies = [each.removeprefix(prompt) for each in replies]
    elif is_blank(prompt):
        raise record.error(NO_PROMPT)
    else:
        replies = _after(prompt, replies)
    check_task_is_whole(record, columns, prompt)
    record.check_text(prompt + "".join(replies))
    return TextPair(prompt, replies, *the_rest(record, columns, [prompt + each for each in replies]))


def read_chat_pair(record: Record, columns: dict[str, Any], ignored: Collection[str]) -> list[ChatRow]:
    """In each, the replies to learn are those after the messages that the two have in common."""
    replies, prompt = [columns.pop(name) for name in SIDES], columns.get("prompt", "")
    has_turns = columns.keys() & {"messages", "conversations", "instruction"}
    if not has_turns and all(isinstance(each, str) for each in (prompt, *replies)):
        rests = _after(prompt, replies)
        if all(transcripts := [_turns_of(prompt + each) for each in rests]):
            replies, columns = transcripts, {name: value for name, value in columns.items() if name != "prompt"}
        elif "prompt" not in columns:
            raise record.error(
                "the chat template needs a prompt apart from chosen and rejected. Give the row a prompt, or set "
                f"data.chat=false to use the texts as they are. It has: {record.columns}."
            )
        elif rests != replies:
            replies = [each.lstrip() for each in rests]
    sides = [row_of(record, dict(columns), as_turns("assistant", reply), ignored) for reply in replies]
    chosen, rejected = (as_context(side.conversation.messages) for side in sides)
    if chosen == rejected:
        return sides[:1] * 2
    shared = shared_length(chosen, rejected)
    if not shared or [each["role"] for side in (chosen, rejected) for each in side[shared:][:1]] != ["assistant"] * 2:
        raise record.error("chosen and rejected must have the same prompt, and then each a reply by the assistant.")
    if is_blank(chosen[:shared]):
        raise record.error(NO_PROMPT)
    for side in sides:
        side.conversation.messages[:shared] = chosen[:shared]
    return sides


def _after(prompt: str, replies: list[str]) -> list[str]:
    """Without the prompt, if both go on from it. "Hello! How are you?" only answers "Hello"."""
    rests = [each.removeprefix(prompt) for each in replies if each.startswith(prompt)]
    return rests if len(rests) == 2 and all(re.match(r"[^.,!?]", each) for each in rests) else replies


def _turns_of(transcript: str) -> list[dict[str, str]]:
    """Empty for any other text."""
    before, *parts = SPEAKER.split(transcript)
    turns = [{"role": role, "content": text.strip()} for role, text in zip(parts[::2], parts[1::2], strict=True)]
    return turns if not before and parts[:1] == ["Human"] and "Assistant" in parts[::2] else []
