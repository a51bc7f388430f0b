"""Recognise the four formats of a chat row by their keys, and turn each into `messages`."""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from lmexp.data.chat.fields import MASK_COLUMN, MASK_FIELD, filled, flags_of, named
from lmexp.data.chat.template import Message
from lmexp.data.io.json_reader import check_depth
from lmexp.data.io.record import Record

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython", "pretraining")},
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    "human": "user",
}
FORMATS = "messages; conversations; instruction and output; or prompt and completion"
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
TEXT_PARTS = ("text", "input_text", "output_text")


class Conversation(NamedTuple):
    messages: list[Message]  # a reply's reasoning is under `reasoning_content`, unless it is part of the text
    tools: list[Any] | None = None

    @property
    def replies(self) -> list[int]:
        """Which messages are to be learnt. A `weight` of 0 leaves one out, as in OpenAI's format."""
        return [
            index
            for index, message in enumerate(self.messages)
            if message["role"] in ("assistant", "pretraining") and message.get("weight", 1)
        ]

    def with_message(self, index: int, message: Message) -> "Conversation":
        return self._replace(messages=[*self.messages[:index], message, *self.messages[index + 1 :]])


class ChatRow(NamedTuple):
    conversation: Conversation
    wanted: bool  # false if it is labelled as not to be trained on
    unused_columns: list[str]  # but for those that look like ids and other metadata


def read_row(record: Record, reply_column: str | None = None, ignored: Collection[str] = ()) -> ChatRow:
    columns, reply = named(record.fields, ignored), None  # each column is removed as it is used
    if reply_column:
        record.require(reply_column, "Set data.reply_column.")
        reply = _as_turns("assistant", columns.pop(reply_column.strip().lower(), None))
    chosen = [
        name for name, value in filled(columns).items() if "chosen" in name and not isinstance(value, int | float)
    ]
    if chosen and not reply and columns[name := min(chosen, key=len)] != columns.get("messages"):
        raise record.error(
            f"this is a preference pair. To train on the replies under {name!r:.40}, set data.reply_column={name:.40}."
        )
    if chosen or reply:
        columns = {name: value for name, value in columns.items() if not re.search("chosen|rejected", name)}
    messages = [_message(record, turn, ignored) for turn in _turns(record, columns, reply)]
    if reply:  # what comes before the last question is common to both sides of a pair
        asked = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
        messages[:asked] = _as_context(messages[:asked])
    if columns.get("system") and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, _message(record, _turn("system", columns.pop("system")), ignored))
    tools = [
        _parsed(record, "a tool", tool) if str(tool).startswith("{") else tool
        for tool in _listed(record, "tools", columns.pop("tools", None) or [])
    ]
    conversation = Conversation(messages, tools or None)
    record.check_text(json.dumps(conversation, ensure_ascii=False, default=str))
    flags = flags_of(record, columns, MASK_COLUMN)
    unused = [name for name, value in filled(columns).items() if _says_more(name, value, messages)]
    return ChatRow(conversation, all(flags.values()), unused)


def read_prompt(record: Record, column: str) -> str | list[Message]:
    """Text, or messages that await a reply."""
    prompt = record.require(column)
    if isinstance(prompt, list) and prompt:
        prompt = [_message(record, turn, ()) for turn in prompt]
        if prompt[-1]["role"] == "assistant":
            raise record.error(f"{column} ends with the assistant's message: remove it, so that the model can reply.")
    elif not isinstance(prompt, str):
        raise record.error(f"{column} must be text or a list of messages, not {prompt!r:.40}.")
    record.check_text(json.dumps(prompt, ensure_ascii=False, default=str))
    return prompt


def split_reasoning(content: str) -> tuple[str, str]:
    """The reasoning that a reply's text starts with, and the answer. The opening tag is often left to the prompt."""
    reasoning, closed, answer = content.partition("</think>")
    return (reasoning.strip().removeprefix("<think>").strip(), answer.lstrip()) if closed else ("", content)


def _says_more(name: str, value: Any, messages: list[Message]) -> bool:
    if re.search("reason|think|score|reward|rating|correct", name) or isinstance(value, list):
        return True
    is_prose = isinstance(value, str) and " " in value.strip()
    return is_prose and not any(value.strip() in message["content"] for message in messages)


def _turns(record: Record, columns: dict[str, Any], reply: list[Any] | None) -> list[Any]:
    """A `reply` stands in for the format's own. If it has several roles, it is the whole conversation."""

    def take(*names: str) -> Any:
        name = next((name for name in names if name in columns), names[-1])
        return columns.pop(name) if name in columns else record.require(name)

    if reply and any(isinstance(turn, dict) and ROLES.get(_role(named(turn))) == "user" for turn in reply):
        return reply
    for name in ("messages", "conversations"):
        if name in columns:
            turns = _listed(record, name, take(name))
            return _as_context(turns) + reply if reply else turns
    if "instruction" in columns:
        parts = (_content(record, columns.pop(name, None))[0] for name in ("instruction", "input"))
        history = _listed(record, "history", columns.pop("history", None) or [])
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise record.error("history must be a list of [question, answer] pairs.")
        turns = [turn for pair in history for turn in map(_turn, ("user", "assistant"), pair)]
        turns.append(_turn("user", "\n\n".join(filter(None, parts))))
        return turns + (reply or [_turn("assistant", take("output"))])
    if "prompt" in columns:
        prompt = _as_context(_as_turns("user", take("prompt")))
        return prompt + (reply or _as_turns("assistant", take("response", "completion")))
    present = Record(record.where, {key: value for key, value in record.fields.items() if value is not None})
    raise record.error(f"a chat row needs {FORMATS}. This one has: {present.columns}.")


def _turn(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _as_turns(role: str, value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value if isinstance(value, dict) else _turn(role, value)]


def _as_context(turns: list[Any]) -> list[Any]:
    return [turn | {"weight": 0} if isinstance(turn, dict) else turn for turn in turns]


def _role(fields: dict[str, Any]) -> str:
    return str(fields.pop("role", fields.pop("from", None))).strip().lower()


def _message(record: Record, turn: Any, ignored: Collection[str]) -> Message:
    if not isinstance(turn, dict):
        raise record.error(f"a message must be an object with a role and content, not {turn!r:.40}.")
    fields = named(turn, ignored)
    if (role := _role(fields)) not in ROLES:
        raise record.error(f"a message has the role {role!r:.40}. Use system, user, assistant or tool.")
    content = fields.pop("content" if "content" in fields else "value", None)
    calls = _listed(record, "tool_calls", fields.pop("tool_calls", None) or [])
    if role in ("function_call", "tool_call"):
        thought, called = split_reasoning(content) if str(content).startswith("<think>") else ("", content)
        called = _parsed(record, "a function call", called)
        content, calls = None, calls + (called if isinstance(called, list) else [called])
        fields |= filled({"reasoning_content": thought})
    elif "function_call" in fields and not calls:
        calls = [fields.pop("function_call")]
    text, reasoning = _content(record, content)
    if calls:
        fields["tool_calls"] = [_tool_call(record, call) for call in calls]
    elif content is None:
        raise record.error(f"a message of the role {role!r} has no content.")
    if ROLES[role] == "assistant":
        given = [fields.pop(name) for name in REASONING_FIELDS if isinstance(fields.get(name), str) and fields[name]]
        reasoning = "\n\n".join(dict.fromkeys(filter(None, [*given, reasoning])))
        if reasoning and text.startswith("<think>") and split_reasoning(text)[0] not in ("", reasoning.strip()):
            raise record.error(
                "a reply has one reasoning in its text and another beside it. "
                "To train on the text's, list the other's field in data.ignore_fields."
            )
    flags = flags_of(record, fields, MASK_FIELD)
    # Only replies are targets, so a flag that asks to train on another turn stays, and is reported as unused.
    is_reply = ROLES[role] in ("assistant", "pretraining")
    fields = {name: value for name, value in fields.items() if name not in flags or (flags[name] and not is_reply)}
    fields |= filled({"reasoning_content": reasoning}) | {"weight": int(all(flags.values()))}
    return _turn(ROLES[role], text) | fields


def _content(record: Record, content: Any) -> tuple[str, str]:
    """Its text and its reasoning."""
    text = reasoning = ""
    for part in content if isinstance(content, list) else ["" if content is None else content]:
        fields = named(part) if isinstance(part, dict) and isinstance(content, list) else {"text": part}
        kind = fields.get("type", "text")
        names = ("text", "value", "content", kind) if kind in TEXT_PARTS + REASONING_FIELDS else ("text",)
        value = next((fields[name] for name in names if name in fields), None)
        if not isinstance(value, str):
            raise record.error(f"content must be text or a list of text parts, not {content!r:.60}.")
        if masks := list(filter(MASK_FIELD.search, fields)):
            raise record.error(f"a part of a message has {masks[0]!r:.40}, but only whole replies can be masked.")
        if kind in REASONING_FIELDS:
            reasoning += value
        else:
            text += value
    return text, reasoning


def _tool_call(record: Record, call: Any) -> dict[str, Any]:
    call = _parsed(record, "a tool call", call)
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise record.error(f"a tool call needs a name and arguments, not {call!r:.60}.")
    given = filled(named(function))
    arguments: Any = next((given[name] for name in ("arguments", "parameters", "args", "input") if name in given), {})
    function = {"name": function["name"], "arguments": _parsed(record, "a tool call's arguments", arguments)}
    return filled({"id": call.get("id")}) | {"type": "function", "function": function}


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
