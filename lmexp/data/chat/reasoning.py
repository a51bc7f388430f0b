"""Give each reply's reasoning to a template where it looks for it, and keep the last reply's from being stripped."""

import re

from lmexp.data.chat.conversations import REASONING_FIELDS, Conversation, split_reasoning
from lmexp.data.chat.template import PROBE, Message, Template

HIDE = "\ufdd3"  # a noncharacter, like PROBE: inside a closing tag, it keeps a template from cutting the text there
CLOSING_TAG = re.compile(r"([<\[]\|?)(/[\w:]+\|?[>\]])")
EMPTY_BLOCK = re.compile(r"(<think>\s*)?</think>\s*\Z")


def with_reasoning(template: Template, conversation: Conversation) -> Conversation:
    for index, message in enumerate(conversation.messages):
        if message["role"] == "assistant":
            conversation = conversation.with_message(index, _placed(template, conversation, index))
    for index in conversation.replies[-1:]:
        conversation = conversation.with_message(index, _kept(template, conversation, index))
    return conversation


def without_empty_block(text: str, start: int, stop: int) -> tuple[str, int, int]:
    """A template that cannot see the reasoning in `text[start:stop]` may have closed an empty block before it."""
    opening = text.rfind("<think>", start, text.index(HIDE, start)) if HIDE in text[start:stop] else -1
    if opening > 0 and (empty := EMPTY_BLOCK.search(text[:opening])):
        return text[: empty.start()] + text[opening:], min(start, empty.start()), stop - len(empty[0])
    return text, start, stop


def _placed(template: Template, conversation: Conversation, index: int) -> Message:
    """In a field, if the template reads one. Otherwise between tags at the start of the text."""
    message = conversation.messages[index]

    def shown(**fields: str) -> str:
        rendered = template.try_render([*conversation.messages[:index], message | fields], conversation.tools)
        return "".join(rendered.split())

    in_field, (in_text, answer) = message.get("reasoning_content"), split_reasoning(message["content"] or "")
    if not (in_field or in_text) or message["content"] is None:
        return message
    as_field = shown(content=answer, **dict.fromkeys(REASONING_FIELDS, PROBE))
    if in_field and PROBE in as_field:
        return message | dict.fromkeys(REASONING_FIELDS, in_field)
    if in_field and in_field.strip() != in_text:
        return message | {"content": f"<think>\n{in_field.strip()}\n</think>\n\n{message['content']}"}
    if PROBE in as_field and as_field != shown(content=f"<think>{PROBE}</think>{answer}"):
        return message | dict.fromkeys(REASONING_FIELDS, in_text) | {"content": answer}
    return message


def _kept(template: Template, conversation: Conversation, index: int) -> Message:
    """The reply as the model would write it: opened as the generation prompt opens it, and with nothing cut."""
    message = conversation.messages[index]
    if not CLOSING_TAG.search(content := message["content"] or ""):
        return message
    if "</think>" in content and (opened := re.search(r"</?think>(\s*)\Z", template.reply_header)):
        content = f"<think>{opened[1]}" + content.lstrip().removeprefix("<think>").lstrip(None if opened[1] else "")
    with_probes, tags = CLOSING_TAG.subn(rf"{PROBE}\g<0>", content)
    if template.render(*conversation.with_message(index, message | {"content": with_probes})).count(PROBE) < tags:
        content = CLOSING_TAG.sub(rf"\1{HIDE}\2", content)
    return message | {"content": content}
