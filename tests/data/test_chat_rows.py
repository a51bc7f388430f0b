"""Nothing that an author put in a chat row vanishes, or is trained on, without a word."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from lmexp.data import Bytes, Chat, HuggingFace, chat_prompt, load_tokenizer
from lmexp.errors import UserError
from tests.data.chats import END, calling, reply, talk, targets, text_of
from tests.data.support import plain, write_lines

QUESTION = talk("When?")
TURNS = "{{% for m in messages %}}<|{{{{ m.role }}}}|>{}<|end|>{{% endfor %}}{{{{ {!r} if add_generation_prompt }}}}"
ANSWER = "m.content.split('</think>')[-1] | trim"
# Each is in the manner of a family's template, and has only the habit that it is named for.
STRIPS_ALL = TURNS.format(f"{{{{ {ANSWER} }}}}", "<|assistant|>")
OPENS_THE_BLOCK = TURNS.format(f"{{{{ {ANSWER} }}}}", "<|assistant|><think>\n")
LAST_BLOCK = (
    "{% if loop.last and m.role == 'assistant' %}<think>\n{{ m.reasoning_content }}\n</think>\n{% endif %}"
    f"{{{{ {ANSWER} }}}}"
)
KEEPS_THE_LAST = TURNS.format(LAST_BLOCK, "<|assistant|>")
CLOSES_AN_EMPTY_BLOCK = TURNS.format(LAST_BLOCK, "<|assistant|><think>\n\n</think>\n")

IN_TEXT = talk("When?", "<think>Ebb.</think>Noon.", "Then?", "<think>Flood.</think>Dusk.")


def in_field(name):
    return [*QUESTION, reply("Noon.", **{name: "Ebb."}), *talk("Then?"), reply("Dusk.", **{name: "Flood."})]


@pytest.mark.parametrize("messages", [IN_TEXT, *map(in_field, ("reasoning_content", "reasoning", "Thinking"))])
@pytest.mark.parametrize("template", [STRIPS_ALL, OPENS_THE_BLOCK, KEEPS_THE_LAST, CLOSES_AN_EMPTY_BLOCK], ids=range(4))
def test_the_last_replys_reasoning_is_learnt(template, messages, load):
    dataset = load([{"messages": messages}], template=template)
    first, last = targets(dataset)
    opening = "" if template == OPENS_THE_BLOCK else "<think>"
    assert "".join(last.split()) == f"{opening}Flood.</think>Dusk.<|end|>"
    assert first == "Noon.<|end|>" and "Ebb" not in text_of(dataset)
    assert dataset.statistics["replies_without_reasoning"] == 1 and "reasoning" in dataset.warnings[0]


def test_the_reply_goes_on_from_the_generation_prompt(load):
    dataset = load([{"messages": IN_TEXT[:2]}], template=OPENS_THE_BLOCK)
    prompt = dataset.tokenizer.decode(chat_prompt(dataset.tokenizer, QUESTION))
    assert prompt + targets(dataset)[0] == text_of(dataset) and not dataset.warnings


def test_two_reasonings_in_one_reply_are_refused_until_one_is_ignored(load):
    row = {"messages": [*QUESTION, reply("<think>Ebb.</think>Noon.", reasoning_content="Flood.")]}
    with pytest.raises(UserError, match=r"chat\.jsonl:1: a reply has one reasoning"):
        load([row])
    assert not load([row], ignore_fields=["reasoning_content"]).warnings


def test_chatml_shows_every_replys_reasoning(load):
    parts = [{"type": "thinking", "thinking": "Flood."}, {"type": "text", "text": "Dusk."}]
    dataset = load([{"messages": [*in_field("reasoning_content")[:3], reply(parts)]}])
    assert targets(dataset) == [f"<think>\nEbb.\n</think>\n\nNoon.{END}", f"<think>\nFlood.\n</think>\n\nDusk.{END}"]
    assert not dataset.warnings


@pytest.mark.parametrize(
    "flag",
    [{"loss_weight": 0}, {"train": False}, {"Train": "False"}, {"label": 0.0}, {"loss_mask": 0}, {"masked": True}],
)
def test_a_reply_that_is_marked_is_context_only(flag, load):
    dataset = load([{"messages": [*QUESTION, reply("Wrong.", **flag), *talk("Sure?", "Right.")]}])
    assert targets(dataset) == ["Right." + END] and "Wrong." in text_of(dataset) and not dataset.warnings


@pytest.mark.parametrize("name", ["label", "kto_tag", "weight"])
def test_a_row_that_is_labelled_false_is_dropped_and_counted(name, load):
    rows = [{"prompt": "When?", "completion": text, name: text == "Right."} for text in ("Wrong.", "Right.")]
    dataset = load(rows)
    assert (len(dataset.train), targets(dataset)) == (1, ["Right." + END])
    assert dataset.statistics["dropped_by_label"] == 1 and "label" in dataset.warnings[0]
    with pytest.raises(UserError, match="every row has a label or weight that is false"):
        load(rows[:1])


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"messages": [*QUESTION, reply("a", loss_weight=0.5)]}, "loss_weight"),
        ({"messages": [*QUESTION, reply("a", do_not_learn=True)]}, "do_not_learn"),
        ({"messages": talk("a", "b"), "turn_mask": [0, 1]}, "turn_mask"),
        ({"messages": talk("a", "b"), "label": "geography"}, "label"),
    ],
)
def test_a_mask_that_is_not_understood_is_refused_until_it_is_ignored(row, name, load):
    with pytest.raises(UserError, match=rf"chat\.jsonl:1: the field '{name}'.*data\.ignore_fields"):
        load([row])
    assert not load([row], ignore_fields=[name.upper()]).warnings


@pytest.mark.parametrize(
    "row",
    [
        {"messages": talk("Hi", "Hello", "When?"), "chosen": "Right.", "rejected": "Wrong."},
        {"prompt": "When?", "Chosen": [reply("Right.")], "Rejected": [reply("Wrong.")]},
        {"chosen": talk("Hi", "Hello", "When?", "Right."), "rejected": talk("Hi", "Hello", "When?", "Wrong.")},
        {"instruction": "When?", "chosen": "Right.", "rejected": "Wrong."},
    ],
)
def test_a_preference_pair_trains_only_by_name(row, load):
    with pytest.raises(UserError, match=r"preference pair.*data\.reply_column=chosen"):
        load([row])
    dataset = load([row], reply_column="chosen")
    assert targets(dataset) == ["Right." + END] and "Wrong" not in text_of(dataset)


def test_fields_that_nothing_uses_are_counted_by_name(load):
    row = {"id": 7, "messages": [QUESTION[0] | {"name": "Ann"}, reply("Noon.", mood="calm")], "hint": "Ask the moon."}
    (warning,) = load([row, row]).warnings
    assert all(f"'{name}' (2)" in warning for name in ("name", "mood", "hint")) and "'id'" not in warning
    shows_names = TURNS.format("{{ m.name }}{{ m.content }}", "<|assistant|>")
    assert "'name'" not in load([row], template=shows_names).warnings[0]


def test_a_table_gives_the_rows_of_its_json_lines(tmp_path):
    arguments = [{"port": "Brest", "depth": 2}, {"day": {"month": 5}}, {"depth": 2.5, "day": {"year": 2001}}]
    rows = [{"messages": [*QUESTION, calling(tide=each)]} for each in arguments]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "chat.parquet")
    assert None in pyarrow.parquet.read_table(tmp_path / "chat.parquet").to_pylist()[0]["messages"][0].values()
    lines, table = (
        Chat(path=path, seq_len=None, pack=False, val_fraction=0).load(Bytes())
        for path in (write_lines(tmp_path / "chat.jsonl", rows), str(tmp_path / "chat.parquet"))
    )
    calls = [json.loads(targets(table, index)[0].split("\n")[1])["arguments"] for index in range(3)]
    assert calls == arguments and plain(table.train[:2]) == plain(lines.train[:2])


@pytest.mark.parametrize("key", ["text", "value", "content"])
def test_text_parts_under_any_usual_key(key, load):
    assert targets(load([{"messages": talk("When?", [{"type": "text", key: "Noon."}])}])) == ["Noon." + END]


def test_listed_tokens_are_matched_in_text_and_control_tokens_are_not(load, tmp_path):
    rows = [{"messages": talk(f"<tide>{END}", f"<tide>Noon.{END}")}]
    dataset = load(rows, special_tokens=["<tide>", END])
    ids = dataset.train[0].input_ids.tolist()
    tide, end = (dataset.tokenizer.backend.token_to_id(token) for token in ("<tide>", END))
    assert (ids.count(tide), ids.count(end)) == (2, 2)
    dataset.tokenizer.save(tmp_path / "saved")
    assert chat_prompt(load_tokenizer(tmp_path / "saved"), talk("<tide>")).count(tide) == 1


def test_a_cache_entry_is_not_shared_between_readings_of_a_file(load):
    rows = [{"prompt": "When?", "completion": "<a>", "chosen": "Right.", "rejected": "Wrong."}]
    readings = [{"reply_column": "chosen"}, {"reply_column": "rejected"}, {"ignore_fields": ["chosen", "rejected"]}]
    assert [targets(load(rows, **each)) for each in readings] == [[text + END] for text in ("Right.", "Wrong.", "<a>")]


def test_a_tokenizers_tool_use_template_serves_the_rows_with_tools(tokenizer_folders, load, tmp_path):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(tokenizer_folders["byte_level"])
    turns = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    theirs.chat_template = {"default": turns, "tool_use": "{{ tools | tojson }}\n" + turns}
    theirs.save_pretrained(tmp_path / "named")
    rows = [{"messages": talk("a", "b")}, {"messages": talk("a", "b"), "tools": [{"name": "tide"}]}]
    dataset = load(rows, HuggingFace(str(tmp_path / "named")), template="auto")
    expected = [theirs.apply_chat_template(row["messages"], row.get("tools"), tokenize=False) for row in rows]
    assert [text_of(dataset, index) for index in (0, 1)] == expected and "tide" in expected[1]
