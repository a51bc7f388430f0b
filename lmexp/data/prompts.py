"""The ids that generation starts from."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from lmexp.contracts import Prompt, Tokenizer
from lmexp.data.chat.conversations import read_prompt
from lmexp.data.chat.masking import ChatEncoder
from lmexp.data.io.record import Record
from lmexp.errors import UserError


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.chat = cache(lambda: ChatEncoder(tokenizer))  # which is slow to make, and needs a template

    def __call__(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            start = [] if self.tokenizer.start_id is None else [self.tokenizer.start_id]
            return start + self.tokenizer.encode([prompt])[0].tolist()
        if len(prompt) and isinstance(prompt[0], Mapping):
            return self.chat().prompt(prompt)
        return [int(token) for token in prompt]

    def of_record(
        self, record: Record, column: str = "prompt", chat: bool = False, system: str | None = None
    ) -> list[int]:
        """Its prompt is text or messages. With `chat`, text is the user's message."""
        prompt = read_prompt(record, column)
        try:
            return self(as_chat(prompt, system) if chat or not isinstance(prompt, str) else prompt)
        except UserError as error:
            raise record.error(str(error)) from None


def prompt_ids(tokenizer: Tokenizer, prompts: Iterable[Prompt]) -> list[list[int]]:
    return list(map(PromptEncoder(tokenizer), prompts))


def as_chat(prompt: str | list[dict[str, Any]], system: str | None = None) -> list[dict[str, Any]]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    lacks_system = system is not None and messages[0]["role"] != "system"
    return [{"role": "system", "content": system}] * lacks_system + messages
