"""Recognise the four formats of a chat row by their keys, and turn each into `messages`."""

import json
from typing import Any, NamedTuple

from lmexp.data.chat.template import Message
from lmexp.data.io.json_reader import check_depth
from lmexp.data.io.record import Record

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython", "pretraining")},
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function"), "tool"),
    "human": "user",
}
FORMATS = "messages; conversations; instruction and output; or prompt and completion"


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None

    @property
    def replies(self) -> list[int]:
        """Which messages are to be learnt. A `weight` of 0 leaves one out, as in OpenAI's format."""
        return [
            index
            for index, message in enumerate(self.messages)
            if message["role"] in ("assistant", "pretraining") and message.get("weight", 1)
        ]


def conversation_of(record: Record) -> Conversation:
    messages = [_message(record, turn) for turn in _turns(record)]
    system = record.get("system")
    if system and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, _message(record, _turn("system", system)))
    conversation = Conversation(messages, _listed(record, "tools", record.get("tools") or []) or None)
    record.check_text(json.dumps(conversation, ensure_ascii=False, default=str))
    return conversation


def _turns(record: Record) -> list[Any]:
    for name in ("messages", "conversations"):
        if record.get(name) is not None:
            return _listed(record, name, record.get(name))
    if record.get("instruction") is not None:
        question = "\n\n".join(filter(None, (_text(record, record.get(name)) for name in ("instruction", "input"))))
        exchanges = [*_listed(record, "history", record.get("history") or []), [question, record.require("output")]]
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in exchanges):
            raise record.error("history must be a list of [question, answer] pairs.")
        return [turn for pair in exchanges for turn in map(_turn, ("user", "assistant"), pair)]
    if (prompt := record.get("prompt")) is not None:
        reply = record.get("response") if record.get("response") is not None else record.require("completion")
        before = prompt if isinstance(prompt, list) else [_turn("user", prompt)]
        before = [turn | {"weight": 0} if isinstance(turn, dict) else turn for turn in before]
        return before + (reply if isinstance(reply, list) else [_turn("assistant", reply)])
    filled = Record(record.where, {key: value for key, value in record.fields.items() if value is not None})
    raise record.error(f"a chat row needs {FORMATS}. This one has: {filled.columns}.")


def _turn(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _message(record: Record, turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise record.error(f"a message must be an object with a role and content, not {turn!r:.40}.")
    fields = {key.lower(): value for key, value in turn.items() if value is not None}
    role = str(fields.pop("role", fields.pop("from", None))).strip().lower()
    if role not in ROLES:
        raise record.error(f"a message has the role {role!r:.40}. Use system, user, assistant or tool.")
    content, calls = fields.pop("content", fields.pop("value", None)), fields.pop("tool_calls", [])
    if role == "function_call":
        content, calls = None, [_parsed(record, "a function call", content)]
    elif "function_call" in fields:
        calls = [fields.pop("function_call")]
    if calls := [_tool_call(record, call) for call in _listed(record, "tool_calls", calls)]:
        fields["tool_calls"] = calls
    elif content is None:
        raise record.error(f"a message of the role {role!r} has no content.")
    if fields.get("weight", 1) not in (0, 1):
        raise record.error(f"a message's weight must be 0 or 1, not {fields['weight']!r:.40}.")
    return _turn(ROLES[role], _text(record, content)) | fields


def _text(record: Record, content: Any) -> str:
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if all(isinstance(part, str) for part in parts):
            return "".join(map(str, parts))
    elif isinstance(content, str | None):
        return content or ""
    raise record.error(f"content must be text or a list of text parts, not {content!r:.60}.")


def _tool_call(record: Record, call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise record.error(f"a tool call needs a name and arguments, not {call!r:.60}.")
    arguments = _parsed(record, "a tool call's arguments", function.get("arguments") or {})
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _listed(record: Record, name: str, value: Any) -> list[Any]:
    if not isinstance(value := _parsed(record, name, value), list):
        raise record.error(f"{name} must be a list, not {value!r:.40}.")
    return value


def _parsed(record: Record, name: str, value: Any) -> Any:
    """CSV cells and OpenAI's arguments hold JSON as a string."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        raise record.error(f"{name}: {value!r:.60} is not valid JSON.") from None
    check_depth(record.where, parsed, value)
    return parsed
