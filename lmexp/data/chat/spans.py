"""Find where each reply lies in a rendered conversation.

A reply is found by position: the conversation is rendered again with a probe in the reply's place, and what
the two renderings do not share is the reply. That needs no help from the template.
"""

import itertools
import re

from lmexp.data.chat.conversations import Conversation
from lmexp.data.chat.reasoning import EMPTY_BLOCK
from lmexp.data.chat.template import PROBE, Template, any_of, shared_length
from lmexp.data.chat.tools import probed
from lmexp.errors import UserError

NO_STOP = "no end-of-turn token follows a reply, so the model would not learn to stop"
CALLS_DROPPED = "the chat template would drop this row's tool calls, or their arguments. Use data.template=chatml."


def reply_span(template: Template, conversation: Conversation, index: int, text: str) -> tuple[int, int]:
    """Where in `text` a reply starts, and where its end-of-turn token stops."""
    messages, tools = conversation
    later, has_calls = messages[index + 1 :], "tool_calls" in messages[index]
    if has_calls:  # the probe makes no call, so what follows from the call has to go too
        later = list(itertools.dropwhile(lambda message: message["role"] != "user", later))
    probe = {"role": messages[index]["role"], "content": PROBE}
    around = template.render_closed([*messages[:index], probe, *later], tools).split(PROBE)
    if len(around) != 2:
        raise unmaskable("it does not show each reply exactly once")
    head, tail = around
    closing = template.closing_token.match(tail)
    if not closing or closing[1] not in template.closers:
        raise unmaskable(NO_STOP)
    start = _start(template, conversation, index, text, head)
    stop = _end_of_calls(template, conversation, index, text) if has_calls else len(text) - len(tail) + closing.end()
    if stop < start or not (has_calls or text[stop:] == tail[closing.end() :]):
        raise unmaskable("what comes after a reply depends on the reply")
    for result in messages[index + 1 : index + 2] if has_calls else ():
        with_probe = conversation.with_message(index + 1, result | {"content": PROBE})
        if start <= template.try_render(*with_probe).find(PROBE) < stop:
            raise unmaskable("it puts a tool's result inside a reply that has both text and a call")
    return start, stop


def unmaskable(cause: str) -> UserError:
    return UserError(f"the chat template cannot be masked reliably: {cause}. Use data.template=chatml.")


def _start(template: Template, conversation: Conversation, index: int, text: str, head: str) -> int:
    """After the `head` that a plain reply has. In the last reply, the model writes all after the generation prompt."""
    start = shared_length(head, text)
    has_head = not head[start:].strip()
    is_last = not any(message["role"] in ("user", "assistant") for message in conversation.messages[index + 1 :])
    if has_head and not (is_last and conversation.messages[index]["role"] == "assistant"):
        return start
    if header := template.reply_header:
        prompt = template.try_render(conversation.messages[:index], conversation.tools, prompt=True)
        if not (prompt and text.startswith(prompt)):  # a prompt may show reasoning that the whole conversation drops
            found = text.rfind(header, 0, start + len(header) - 1)
            is_own = found >= 0 and not any(closer in head[found + len(header) :] for closer in template.closers)
            prompt = text[: found + len(header)] if is_own else ""
        if prompt and not (has_head and prompt.rstrip() == head.rstrip()):
            return len(prompt)
    if has_head:
        return start
    if (empty := EMPTY_BLOCK.search(head)) and empty.start() <= start:  # the probe has no reasoning
        return empty.start()
    raise unmaskable("what comes before a reply depends on the reply")


def _end_of_calls(template: Template, conversation: Conversation, index: int, text: str) -> int:
    """At the first end-of-turn token after the last call's name, or where the reply would end if nothing followed."""
    *calls, last = conversation.messages[index]["tool_calls"]
    messages, tools = conversation.with_message(
        index, conversation.messages[index] | {"tool_calls": [*calls, probed(last)]}
    )
    before, found, _ = template.render(messages, tools).partition(PROBE)
    if not found:
        raise UserError(CALLS_DROPPED)
    if not text.startswith(before):
        raise unmaskable("what comes before a call depends on the call")
    rest = template.render_closed(messages[: index + 1], tools).partition(PROBE)[2].replace(PROBE, "").rstrip()
    limit = len(before) + len(rest) if text.startswith(rest, len(before)) else len(text)
    if closer := re.compile(any_of(template.closers)).search(text, len(before), limit):
        return closer.end()
    if text[len(before) : limit] != rest or not re.search(rf"{template.closing_token.pattern}\Z", rest):
        raise unmaskable(NO_STOP)
    return limit
