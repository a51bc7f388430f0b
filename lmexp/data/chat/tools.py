"""Templates disagree on how tools and their calls are given. These are the forms that they want."""

import functools
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from lmexp.data.chat.conversations import Conversation
from lmexp.data.chat.template import PROBE, Message, Template


def with_shown_tools(template: Template, conversation: Conversation) -> Conversation | None:
    """With its tools as given, inside a `function` wrapper or without one. None if the template shows none of these."""
    messages, tools = conversation
    if not tools:
        return conversation
    bare = [tool.get("function", tool) if isinstance(tool, dict) else tool for tool in tools]
    opening = list(itertools.takewhile(lambda message: message["role"] != "assistant", messages))
    for form in (tools, [{"type": "function", "function": tool} for tool in bare], bare):
        if template.try_render(opening or messages, list(map(probed, form))).count(PROBE) >= len(tools):
            return Conversation(messages, form)
    return None


def probed(tool: Any) -> Any:
    """A tool or a call, with the probe after its name."""
    if not isinstance(tool, dict):
        return f"{tool}{PROBE}"
    if isinstance(tool.get("function"), dict):
        return tool | {"function": probed(tool["function"])}
    return tool | {"name": f"{tool.get('name', '')}{PROBE}"}


def call_forms(conversation: Conversation) -> Iterator[Conversation]:
    """The conversation as given, and then with more and more changes to its calls."""
    yield conversation
    changes = [_arguments_as_strings, _with_ids, _without_content]
    for count in range(len(changes)) if any("tool_calls" in message for message in conversation.messages) else ():
        for chosen in itertools.combinations(changes, count + 1):
            messages = functools.reduce(lambda messages, change: list(change(messages)), chosen, conversation.messages)
            yield conversation._replace(messages=messages)


def _arguments_as_strings(messages: list[Message]) -> Iterator[Message]:
    def changed(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": arguments}}

    for message in messages:
        yield (
            message | {"tool_calls": list(map(changed, message["tool_calls"]))} if "tool_calls" in message else message
        )


def _with_ids(messages: list[Message]) -> Iterator[Message]:
    """Of nine letters and digits, as Mistral's must be. A result that names no call answers the first open one."""
    numbers, unanswered = itertools.count(1), list[tuple[Any, dict[str, Any]]]()
    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered = []
            for call in calls:
                fits = re.fullmatch(r"[a-zA-Z0-9]{9}", str(call.get("id")))
                unanswered.append((call.get("id"), call if fits else call | {"id": f"call{next(numbers):05}"}))
            message = message | {"tool_calls": [call for _, call in unanswered]}
        elif message["role"] == "tool" and unanswered:
            given, answered = [id_ for id_, _ in unanswered], message.get("tool_call_id")
            _, call = unanswered.pop(given.index(answered) if answered in given else 0)
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        yield message


def _without_content(messages: list[Message]) -> Iterator[Message]:
    return (message | {"content": None} if "tool_calls" in message else message for message in messages)
