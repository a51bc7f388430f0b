"""The ids that generation starts from."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from lmexp.contracts import Tokenizer
from lmexp.data.chat.conversations import ChatRow, read_prompt
from lmexp.data.chat.masking import ChatEncoder
from lmexp.data.chat.template import Message, Template
from lmexp.data.io.record import Record
from lmexp.data.tokenizers.vocabulary import Vocabulary
from lmexp.errors import UserError


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.chat = cache(lambda: ChatEncoder(tokenizer))  # which is slow to make, and needs a template

    @property
    def template(self) -> Template | None:
        return self.tokenizer.template if isinstance(self.tokenizer, Vocabulary) else None

    def __call__(self, prompt: Any, losses: Counter[str] | None = None) -> list[int]:
        """Of a `Prompt`, or of what `read_prompt` gives. What the user should hear of is added to `losses`."""
        losses = Counter() if losses is None else losses
        if isinstance(prompt, str):  # it is the user's own template, so a special token in it means that token
            ids = getattr(self.tokenizer, "encode_special", self.tokenizer.encode)([prompt])[0].tolist()
            if self.template and not self.template.closing_token.search(prompt):
                losses["without_template"] += 1
            return ids if (start := self.tokenizer.start_id) is None or ids[:1] == [start] else [start, *ids]
        if not isinstance(prompt, ChatRow):
            if not (len(prompt) and isinstance(prompt[0], Mapping)):
                return [int(token) for token in prompt]
            prompt = read_prompt(Record("A prompt", {"prompt": list(map(dict, prompt))}))
        chat = self.chat().row(prompt, prompt=True)
        losses.update(chat.losses)
        return chat.ids.tolist()

    def refuse_templated(self, prompt: Any) -> None:
        """Of a string that is about to become a user's message."""
        if not (self.template and isinstance(prompt, str)):
            return
        header, token = self.template.reply_header.strip(), self.template.closing_token
        if token.search(header) and token.match(prompt) and prompt.rstrip().endswith(header):
            raise UserError(
                "this prompt is already under the chat template, and would be put under it again. To use it as it is, "
                "set data.chat=false, and give it no system message, tools or chat_template_kwargs."
            )


def chat_prompt(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[int]:
    """The ids of `messages` under the tokenizer's chat template, up to where the next reply starts."""
    return PromptEncoder(tokenizer)(messages)
