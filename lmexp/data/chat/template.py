"""Render a Jinja chat template as transformers does, without the seconds that importing it takes."""

import json
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from lmexp.errors import UserError

Message = dict[str, Any]

PROBE = "\ufdd0"  # a Unicode noncharacter: it stands in for a reply, to show where the template puts one
TODAY = datetime(2024, 7, 26)  # some templates print the date, and the rows must not depend on it
OURS = ("messages", "tools", "add_generation_prompt")  # the variables that a row's options cannot set
QUESTION: Message = {"role": "user", "content": "?"}
REPLY: Message = {"role": "assistant", "content": PROBE}
CALL = {"id": "call00001", "type": "function", "function": {"name": PROBE, "arguments": {}}}
RESULT = {"role": "tool", "content": "!", "tool_call_id": CALL["id"], "name": "tool"}


class Template:
    def __init__(self, source: str, named_tokens: dict[str, str], added_tokens: Iterable[str]) -> None:
        import jinja2.sandbox

        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(named_tokens, raise_exception=_refuse, strftime_now=TODAY.strftime)
        # Replies are found without transformers' generation markers, so those become blocks that do nothing.
        source = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1if true\2", source)
        source = re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endif\2", source)
        try:
            self._compiled = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"Line {error.lineno} of the chat template is not Jinja: {error}") from error
        self.closing_token = re.compile(rf"\s*({any_of(added_tokens)})")
        self._options: dict[str, Any] = {}
        self.variables = {name.name for name in environment.parse(source).find_all(jinja2.nodes.Name)} - set(OURS)

    def with_options(self, options: dict[str, Any]) -> "Template":
        """A row's `chat_template_kwargs` may change all that has been found out about the template."""
        if not options:
            return self
        other = object.__new__(Template)
        vars(other).update({name: value for name, value in vars(self).copy().items() if not hasattr(Template, name)})
        other._options = options
        return other

    def render(self, messages: Sequence[Message], tools: Any = None, prompt: bool = False) -> str:
        """The conversation as text; with `prompt`, followed by the header of the next reply."""
        try:
            return self._compiled.render(self._options | dict(zip(OURS, (messages, tools, prompt), strict=True)))
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(
                f"the chat template fails on this conversation ({error}). Try data.template=chatml."
            ) from error

    def try_render(self, messages: Sequence[Message], tools: Any = None, prompt: bool = False) -> str:
        """Empty if the template fails. One that is made for tools may need a list of them."""
        try:
            return self.render(messages, tools, prompt)
        except UserError:
            return self.try_render(messages, [], prompt) if tools is None else ""

    def render_closed(self, messages: Sequence[Message], tools: Any = None) -> str:
        """With the token that ends the last reply, even where that is the header of the next turn."""
        text = self.render(messages, tools)
        if not (self.header_ends_turn and messages and messages[-1]["role"] == "assistant"):
            return text
        return text + ((self.end_of_call if messages[-1].get("tool_calls") else self.end_of_turn) or "")

    @cached_property
    def reply_header(self) -> str:
        """What the generation prompt adds to a question."""
        without, prompt = (self.try_render([QUESTION], prompt=prompt) for prompt in (False, True))
        return prompt[shared_length(without, prompt) :]

    @cached_property
    def header_ends_turn(self) -> bool:
        """Whether nothing follows a final reply, as in GLM: the model stops by writing the next role's header."""
        return self.try_render([QUESTION, REPLY]).rstrip().endswith(PROBE)

    @cached_property
    def end_of_turn(self) -> str | None:
        """The token that follows a final reply."""
        return self._closing([QUESTION, REPLY, QUESTION] if self.header_ends_turn else [QUESTION, REPLY])

    @cached_property
    def end_of_call(self) -> str | None:
        """The token that ends a reply with a tool call."""
        messages = [QUESTION, REPLY | {"content": "", "tool_calls": [CALL]}]
        text = self.try_render(messages).rstrip()
        if self.header_ends_turn:
            closing = self.closing_token.match(self.try_render([*messages, RESULT]), len(text))
        else:
            closing = re.search(rf"{self.closing_token.pattern}\Z", text)
        return closing[1] if closing and PROBE in text else None

    @cached_property
    def closers(self) -> set[str]:
        """The tokens that end a turn. Some templates end earlier replies as they end a question."""
        return set(filter(None, [self.end_of_turn, self._closing([QUESTION | {"content": PROBE}])]))

    @cached_property
    def frame(self) -> str:
        """What the template writes around the turns of a plain conversation."""
        turns = [QUESTION, REPLY, QUESTION, REPLY]
        samples = (turns, [QUESTION | {"role": "system"}, *turns])
        return "".join(map(self.try_render, samples)) + self.reply_header

    def _closing(self, messages: list[Message]) -> str | None:
        closing = self.closing_token.match(self.try_render(messages).partition(PROBE)[2])
        return closing[1] if closing else None


def one_template(templates: dict[str, str]) -> str | None:
    """A tokenizer's named templates as one, which chooses between them as transformers does."""
    if not {"default", "tool_use"} <= templates.keys():
        return templates.get("default")
    # Jinja drops the last line end of a template, the first after a tag, and the blanks before one.
    with_tools, default = (templates[name].removesuffix("\n") + "{{ '' }}" for name in ("tool_use", "default"))
    return "{% if tools %}\n" + with_tools + "{% else %}\n" + default + "{% endif %}"


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Of what both begin with."""
    if other[: len(one)] == one:
        return len(one)
    return next((index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other))


def any_of(tokens: Iterable[str]) -> str:
    """A pattern for the longest of `tokens` that matches."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
