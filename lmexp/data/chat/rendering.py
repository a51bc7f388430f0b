"""Render a conversation in a form that its template takes, and check that all of it arrived."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from lmexp.data.chat.conversations import Conversation, split_reasoning
from lmexp.data.chat.fields import filled
from lmexp.data.chat.reasoning import HIDE, with_reasoning, without_empty_block
from lmexp.data.chat.spans import CALLS_DROPPED, reply_span, unmaskable
from lmexp.data.chat.template import Message, Template
from lmexp.data.chat.tools import call_forms, with_shown_tools
from lmexp.errors import UserError

UNUSED = "unused field "
READ_FIELDS = ("role", "content", "weight")
READ_BY_ROLE = {"assistant": ("reasoning_content", "tool_calls"), "tool": ("tool_call_id", "name")}


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # of the replies to learn
    losses: Counter[str]  # what the template left out, by the names of the statistics, and `unused` fields


def unused(names: Iterable[str]) -> Counter[str]:
    return Counter(UNUSED + name for name in names)


def render(template: Template, conversation: Conversation, prompt: bool = False) -> Rendered:
    """With `prompt`, up to where the next reply starts."""
    with_tools, errors, results = with_shown_tools(template, conversation), [], []
    for form in call_forms(with_tools or conversation):
        try:
            results.append(_render(template, conversation, with_reasoning(template, form), prompt))
        except UserError as error:
            errors.append(error)
        if results and not results[-1].losses["rendered_in_part"]:
            break
    if not results:
        raise min(errors, key=lambda error: error.__cause__ is not None)  # a form that renders says more than a crash
    best = min(results, key=lambda each: each.losses["rendered_in_part"])
    best.losses["rendered_in_part"] = int(with_tools is None or best.losses["rendered_in_part"] > 0)
    return best


def _render(template: Template, given: Conversation, form: Conversation, prompt: bool) -> Rendered:
    text = template.render(*form, prompt=True) if prompt else template.render_closed(*form)
    spans = [reply_span(template, form, index, text) for index in form.replies]
    if (edges := [edge for span in spans for edge in span]) != sorted(edges):
        raise unmaskable("it reorders the replies")
    if spans:
        text, start, stop = without_empty_block(text, *spans[-1])
        spans[-1] = start, stop
    replies = {index: text[start:stop] for index, (start, stop) in zip(form.replies, spans, strict=True)}
    whole, losses = _squeezed(text), unused(_unused_fields(template, given, form))
    for index, message in enumerate(given.messages):
        place = _squeezed(replies[index]) if index in replies else whole
        reasoning, answer = split_reasoning(message["content"])
        if not _shows(place, answer) or (message["role"] != "assistant" and not _shows(place, reasoning)):
            losses["replies_without_text" if index in replies else "rendered_in_part"] += 1
        if message["role"] == "assistant":
            place = "".join(place.rsplit(_squeezed(answer), 1)) if index in replies and answer.strip() else place
            thoughts = (reasoning, message.get("reasoning_content", ""))
            losses["replies_without_reasoning"] += not all(_shows(place, thought) for thought in thoughts)
            if not _shows_calls(place, message):
                if index in replies:
                    raise UserError(CALLS_DROPPED)
                losses["rendered_in_part"] += 1
    return Rendered(text, spans, losses)


def _unused_fields(template: Template, given: Conversation, form: Conversation) -> Iterator[str]:
    """Once for each message, the names of those without which the text is the same."""
    extra = [
        filled(message).keys() - {*READ_FIELDS, *READ_BY_ROLE.get(message["role"], ())} for message in given.messages
    ]
    for name in sorted(set().union(*extra)):
        without = [
            {key: value for key, value in message.items() if key != name or name not in names}
            for message, names in zip(form.messages, extra, strict=True)
        ]
        if template.try_render(without, form.tools) == template.render(*form):
            yield from (name for names in extra if name in names)


def _shows_calls(place: str, message: Message) -> bool:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    names = Counter(_squeezed(function["name"]) for function in functions)
    arguments = [function["arguments"] for function in functions if isinstance(function["arguments"], dict)]
    return (
        all(place.count(name) >= count for name, count in names.items())
        and all(_shows(place, key) or _shows(place, value) for each in arguments for key, value in each.items())
        and not any(each and _is_python(place, each) for each in arguments)
    )


def _is_python(place: str, arguments: dict[str, Any]) -> bool:
    """A template that wants a string prints a dictionary in Python's syntax, which is not JSON."""
    return _squeezed(str(arguments)) in place and "{'" not in json.dumps(arguments, default=str)


def _shows(place: str, part: Any) -> bool:
    """Templates trim text, and some print it as JSON."""
    return _squeezed(str(part)) in place or any(
        _squeezed(json.dumps(part, ensure_ascii=escaped, default=str)).strip('"') in place for escaped in (False, True)
    )


def _squeezed(text: str) -> str:
    return "".join(text.replace(HIDE, "").split())
