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

    def render(self, messages: Sequence[Message], tools: Any = None, prompt: bool = False) -> str:
        """The conversation as text; with `prompt`, followed by the header of the next reply."""
        try:
            return self._compiled.render(messages=messages, tools=tools, add_generation_prompt=prompt)
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(
                f"the chat template fails on this conversation ({error}). Try data.template=chatml."
            ) from error

    @cached_property
    def end_of_turn(self) -> str | None:
        """The token that follows a final reply."""
        return self._closing([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": PROBE}])

    @cached_property
    def closers(self) -> set[str | None]:
        """The tokens that end a turn. Some templates end earlier replies as they end a question."""
        return {self.end_of_turn, self._closing([{"role": "user", "content": PROBE}])}

    def _closing(self, messages: list[Message]) -> str | None:
        try:
            closing = self.closing_token.match(self.render(messages).partition(PROBE)[2])
        except UserError:
            return None
        return closing[1] if closing else None


def any_of(tokens: Iterable[str]) -> str:
    """A pattern for the longest of `tokens` that matches."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
