"""Tokenize a prompt, or a conversation with a loss mask over the tokens that the assistant says."""

import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from lmexp.contracts import Tokenizer
from lmexp.data.chat.conversations import ChatRow, read_prompt
from lmexp.data.chat.forms import HIDE
from lmexp.data.chat.messages import Conversation
from lmexp.data.chat.rendering import render, unmaskable, unused
from lmexp.data.chat.template import PROBE, Message, Template, any_of
from lmexp.data.io.record import Record
from lmexp.data.tokenizers.options import Chars
from lmexp.data.tokenizers.vocabulary import Vocabulary
from lmexp.errors import UserError

# Noncharacters, like PROBE. BREAK disguises a special token that a message spells. The template's own special
# tokens are then replaced by aliases, which the tokenizer matches while it reads the spelled ones as text.
BREAK, ALIAS = "\ufdd1", "\ufdd2"
REASONING_TAGS = ("<think>", "</think>")


class TokenizedChat(NamedTuple):
    ids: np.ndarray
    loss_mask: np.ndarray  # whether each token is a target
    losses: Counter[str]  # as in `Rendered`


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if not isinstance(tokenizer, Vocabulary) or tokenizer.template is None:
            raise UserError("This tokenizer has no chat template: prompt it with plain text, or tune with data=chat.")
        self.tokenizer, self.template = tokenizer, tokenizer.template
        special = {id_: token for id_, token in tokenizer.added_tokens.items() if token.special}
        self.aliases = {token.content: f"{ALIAS}{id_}{ALIAS}" for id_, token in special.items()}
        self.special = re.compile(any_of(self.aliases))
        self.in_text = set(filter(self._is_not_control, tokenizer.tokens_in_text))
        self.backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        self.backend.encode_special_tokens = True
        self.backend.post_processor = tokenizers.processors.Sequence([])  # or it might trim the offsets
        self.real_ids = np.arange(tokenizer.vocab_size + len(special))
        for id_, token in special.items():
            options = {name: getattr(token, name) for name in ("lstrip", "rstrip", "normalized")}
            self.backend.add_tokens([tokenizers.AddedToken(self.aliases[token.content], **options)])
            self.real_ids[self.backend.token_to_id(self.aliases[token.content])] = id_

    def row(self, row: ChatRow, prompt: bool = False) -> TokenizedChat:
        disguised = Conversation(*map(self._disguised, row.conversation))
        text, spans, losses = render(self.template.with_options(self._disguised(row.options)), disguised, prompt)
        unread = (f"chat_template_kwargs.{name}" for name in row.options.keys() - self.template.variables)
        losses.update(unused([*row.unused_columns, *unread]))
        losses["with_spelled_tokens"] = int(BREAK in text)
        edges = [0, *itertools.chain.from_iterable(spans), len(text)]
        parts = [self._aliased(text[start:stop].replace(HIDE, "")) for start, stop in itertools.pairwise(edges)]
        aliased, ends = "".join(parts), list(itertools.accumulate(map(len, parts)))
        ids, offsets = self._tokenized(aliased)

        loss_mask = np.zeros(len(ids), bool)
        for start, stop in zip(ends[:-1:2], ends[1::2], strict=True):
            inside = (offsets[:, 1] > start) & (offsets[:, 0] < stop)
            # A reply's first token may take in blanks, or the end of the tag that opens its reasoning.
            if not "<think>".endswith(aliased[offsets[inside, 0].min(initial=start) : start].strip()):
                raise unmaskable("one token holds both a role's header and the start of its reply")
            loss_mask |= inside
        return TokenizedChat(ids, loss_mask, losses)

    def _is_not_control(self, token: str) -> bool:
        """A message must never be able to end its turn, or to start another."""
        frames_turns = token in self.template.frame and not re.search("think|thought|reason", token, re.IGNORECASE)
        return not frames_turns and token not in (self.template.end_of_call, *self.tokenizer.named_tokens.values())

    def _disguised(self, value: Any, kept: Sequence[str] = ()) -> Any:
        if isinstance(value, dict):
            tags = REASONING_TAGS if value.get("role") == "assistant" else ()
            return {self._disguised(key): self._disguised(item, tags) for key, item in value.items()}
        if isinstance(value, list):
            return [self._disguised(item) for item in value]
        if not isinstance(value, str):
            return value
        if reserved := re.search(f"[{PROBE}{BREAK}{ALIAS}{HIDE}]", value):
            raise UserError(f"a message holds U+{ord(reserved[0]):X}, which is not a character. Remove it.")
        matched = {*self.in_text, *kept}
        return self.special.sub(lambda token: token[0] if token[0] in matched else BREAK.join(token[0]), value)

    def _aliased(self, text: str) -> str:
        return self.special.sub(lambda token: self.aliases[token[0]], text).replace(BREAK, "")

    def _tokenized(self, aliased: str) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(self.tokenizer, Chars):  # its `encode` refuses a character that the pipeline would skip
            self.tokenizer.encode(aliased.split(ALIAS)[::2])
        [encoding] = self.backend.encode_batch([aliased], add_special_tokens=False)  # releases the GIL
        return self.real_ids[encoding.ids], np.array(encoding.offsets).reshape(-1, 2)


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
