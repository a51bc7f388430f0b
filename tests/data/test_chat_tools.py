"""Conversations with tools, under templates that each have one habit of a real family's."""

import json

import pytest

from lmexp.errors import UserError
from tests.data.chats import END, calling, reply, talk, targets, text_of

TOOL = {"name": "tide", "description": "High water."}
RESULT = {"role": "tool", "content": "RESULT"}
MESSAGES = [*talk("When?"), calling(tide={"port": 'Br"est'}), RESULT, reply("Noon.")]
CALL = 'tide{"port": "Br\\"est"}'
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"


def template(body=CALLS + "{{ m.content }}", before=""):
    return before + "{% for m in messages %}<|{{ m.role }}|>" + body + "<|end|>{% endfor %}"


def refuses(condition):
    return template(f"{{{{ raise_exception('No.') if {condition} }}}}{CALLS}{{{{ m.content or '' }}}}")


HABITS = {
    "a result needs its call": refuses("m.role == 'tool' and not loop.previtem.tool_calls"),
    "ids of nine characters": refuses("m.role == 'tool' and m.tool_call_id | length != 9"),
    "no content beside a call": refuses("m.tool_calls and m.content is not none"),
    "arguments are joined as a string": template(
        "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}{{ m.content }}"
    ),
    "arguments are printed as they are": template(CALLS.replace(" | tojson", "") + "{{ m.content }}"),
    "tools have a wrapper": template(before="{% for t in tools %}{{ t.function.name + '?' }}{% endfor %}"),
}


@pytest.mark.parametrize("as_string", [False, True])
@pytest.mark.parametrize("habit", HABITS)
def test_the_call_and_the_reply_are_learnt_and_the_result_is_not(habit, as_string, load):
    call = calling(tide=json.dumps({"port": 'Br"est'})) if as_string else MESSAGES[1]
    row = {"messages": [MESSAGES[0], call, *MESSAGES[2:]], "tools": [TOOL] if "wrapper" in habit else None}
    dataset = load([row], template=HABITS[habit])
    assert targets(dataset) == [f"{CALL}<|end|>", "Noon.<|end|>"]
    assert "RESULT" in text_of(dataset) and not dataset.warnings


def test_parallel_sharegpt_calls(load):
    calls = [{"name": "tide", "arguments": {"port": port}} for port in ("Brest", "Cork")]
    turns = {"human": "When?", "function_call": json.dumps(calls), "observation": "RESULT", "gpt": "Noon."}
    row = {
        "conversations": [{"from": role, "value": text} for role, text in turns.items()],
        "tools": json.dumps([TOOL]),
    }
    expected = "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)
    assert targets(load([row])) == [expected + END, "Noon." + END]


def test_the_next_roles_header_may_be_the_stop_token(load):
    source = template().replace("<|end|>", "").replace("<|{{ m.role }}|>", "{{ '<|' + m.role + '|>' }}")
    dataset = load([{"messages": MESSAGES}], template=source, special_tokens=["<|tool|>"])
    assert targets(dataset) == [f"{CALL}<|tool|>", "Noon.<|user|>"]
    assert dataset.tokenizer.decode(dataset.tokenizer.stop_ids[:2]) == "<|user|><|tool|>"


WITH_TEXT = [MESSAGES[0], MESSAGES[1] | {"content": "Let me look."}, *MESSAGES[2:]]


def test_text_that_a_template_drops_beside_a_call_is_counted(load):
    dataset = load([{"messages": WITH_TEXT}], template=template(CALLS + "{{ m.content if not m.tool_calls }}"))
    assert targets(dataset) == [f"{CALL}<|end|>", "Noon.<|end|>"]
    assert dataset.statistics["replies_without_text"] == 1 and "beside a call" in dataset.warnings[0]


def test_a_result_is_never_learnt_even_if_the_template_puts_it_inside_the_reply(load):
    source = (
        "{% for m in messages %}{% if m.role != 'tool' %}<|{{ m.role }}|>" + CALLS + "{% if m.tool_calls %}"
        "{{ '<|result|>' + loop.nextitem.content if not loop.last }}{% endif %}{{ m.content or '' }}<|end|>"
        "{% endif %}{% endfor %}"
    )
    with pytest.raises(UserError, match="puts a tool's result inside a reply"):
        load([{"messages": WITH_TEXT}], template=source)


def test_a_call_before_a_reply_that_alone_gets_a_reasoning_block(load):
    block = "{{ '<think>\n\n</think>\n' if loop.last and m.role == 'assistant' }}"
    prompt = "{{ '<|assistant|><think>\n' if add_generation_prompt }}"
    dataset = load([{"messages": MESSAGES}], template=template(block + CALLS + "{{ m.content }}") + prompt)
    assert targets(dataset) == [f"{CALL}<|end|>", "\n</think>\nNoon.<|end|>"]
