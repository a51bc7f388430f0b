"""Tokenize a conversation under a chat template, and find the tokens that the assistant says.

A reply is found by position: the conversation is rendered again with a probe in the reply's place, and what
the two renderings do not share is the reply. That needs no help from the template.
"""

import itertools
import json
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from lmexp.contracts import Tokenizer
from lmexp.data.chat.conversations import Conversation
from lmexp.data.chat.template import PROBE, Message, any_of
from lmexp.data.tokenizers.options import Chars
from lmexp.data.tokenizers.vocabulary import Vocabulary
from lmexp.errors import UserError

# Noncharacters, like PROBE. BREAK disguises a special token that a message spells. The template's own special
# tokens are then replaced by aliases, which the tokenizer matches while it reads the spelled ones as text.
BREAK, ALIAS = "\ufdd1", "\ufdd2"


class TokenizedChat(NamedTuple):
    ids: np.ndarray
    loss_mask: np.ndarray  # whether each token is a target
    complete: bool  # false if the template left out the tools or a message


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if not isinstance(tokenizer, Vocabulary) or tokenizer.template is None:
            raise UserError("This tokenizer has no chat template: leave out --chat, or tune with data=chat.")
        self.tokenizer, self.template = tokenizer, tokenizer.template
        special = {id_: token for id_, token in tokenizer.added_tokens.items() if token.special}
        self.aliases = {token.content: f"{ALIAS}{id_}{ALIAS}" for id_, token in special.items()}
        self.special = re.compile(any_of(self.aliases))
        self.backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        self.backend.encode_special_tokens = True
        self.backend.post_processor = tokenizers.processors.Sequence([])  # or it might trim the offsets
        self.real_ids = np.arange(tokenizer.vocab_size + len(special))
        for id_, token in special.items():
            options = {name: getattr(token, name) for name in ("lstrip", "rstrip", "normalized")}
            self.backend.add_tokens([tokenizers.AddedToken(self.aliases[token.content], **options)])
            self.real_ids[self.backend.token_to_id(self.aliases[token.content])] = id_

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        text = self.template.render(self._disguised(list(messages)), prompt=True)
        return self._tokenized(self._aliased(text))[0].tolist()

    def conversation(self, conversation: Conversation) -> TokenizedChat:
        messages, tools = conversation = Conversation(*self._disguised(list(conversation)))
        text = self.template.render(messages, tools)
        edges = [0, *(edge for index in conversation.replies for edge in self._reply(conversation, index, text))]
        if edges != sorted(edges):
            raise _unmaskable("it reorders the replies")
        parts = [self._aliased(text[start:stop]) for start, stop in itertools.pairwise([*edges, len(text)])]
        aliased, ends = "".join(parts), list(itertools.accumulate(map(len, parts)))
        ids, offsets = self._tokenized(aliased)

        loss_mask = np.zeros(len(ids), bool)
        for start, stop in zip(ends[:-1:2], ends[1::2], strict=True):
            inside = (offsets[:, 1] > start) & (offsets[:, 0] < stop)
            if aliased[offsets[inside, 0].min(initial=start) : start].strip():
                raise _unmaskable("one token holds both a role's header and the start of its reply")
            loss_mask |= inside
        return TokenizedChat(ids, loss_mask, _shows_everything(conversation, text))

    def _reply(self, conversation: Conversation, index: int, text: str) -> tuple[int, int]:
        """Where in `text` a reply starts, and where its end-of-turn token stops."""
        messages, tools = conversation
        probe = {"role": messages[index]["role"], "content": PROBE}
        around = self.template.render([*messages[:index], probe, *messages[index + 1 :]], tools).split(PROBE)
        if len(around) != 2:
            raise _unmaskable("it does not show each reply exactly once")
        head, tail = around
        closing = self.template.closing_token.match(tail)
        if not closing or closing[1] not in self.template.closers:
            raise _unmaskable("no end-of-turn token follows a reply, so the model would not learn to stop")
        start = len(head) if text.startswith(head) else len(os.path.commonprefix([head, text]))  # noqa: RUF071
        if head[start:].strip():
            # The header depends on the reply, as with reasoning: the model writes all after its prompt.
            prompt = self.template.render(messages[:index], tools, prompt=True)
            if not text.startswith(prompt) or prompt == self.template.render(messages[:index], tools):
                raise _unmaskable("what comes before a reply depends on the reply")
            start = len(prompt)
        stop = len(text) - len(tail) + closing.end()
        if stop < start or text[stop:] != tail[closing.end() :]:
            raise _unmaskable("what comes after a reply depends on the reply")
        _check_calls(messages[index], text[start:stop])
        return start, stop

    def _disguised(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._disguised(key): self._disguised(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._disguised(item) for item in value]
        if not isinstance(value, str):
            return value
        if reserved := re.search(f"[{PROBE}{BREAK}{ALIAS}]", value):
            raise UserError(f"a message holds U+{ord(reserved[0]):X}, which is not a character. Remove it.")
        return self.special.sub(lambda spelled: BREAK.join(spelled[0]), value)

    def _aliased(self, text: str) -> str:
        return self.special.sub(lambda token: self.aliases[token[0]], text).replace(BREAK, "")

    def _tokenized(self, aliased: str) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(self.tokenizer, Chars):  # its `encode` refuses a character that the pipeline would skip
            self.tokenizer.encode(aliased.split(ALIAS)[::2])
        [encoding] = self.backend.encode_batch([aliased], add_special_tokens=False)  # releases the GIL
        return self.real_ids[encoding.ids], np.array(encoding.offsets).reshape(-1, 2)


def chat_prompt(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[int]:
    """The ids of `messages` under the tokenizer's chat template, up to where the next reply starts."""
    return ChatEncoder(tokenizer).prompt(messages)


def _check_calls(message: Message, rendered: str) -> None:
    rest = rendered.replace(message["content"].strip(), "", 1)
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    if any(rest.count(name) < names.count(name) for name in names):
        raise UserError("the chat template would drop this row's tool calls. Use data.template=chatml.")


def _shows_everything(conversation: Conversation, text: str) -> bool:
    expected = [message["content"].strip() for message in conversation.messages if message["role"] != "assistant"]
    for tool in conversation.tools or ():
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        expected.append(str(function.get("name", "")) if isinstance(function, dict) else "")
    return all(part in text or json.dumps(part, ensure_ascii=False) in text for part in expected)


def _unmaskable(cause: str) -> UserError:
    return UserError(f"the chat template cannot be masked reliably: {cause}. Use data.template=chatml.")
