"""Chats, pairs and prompts get the ids that transformers gives the same messages, and stop where it stops."""

import csv
import json

import numpy as np
import pytest

from lmexp.config import compose
from lmexp.contracts import IGNORED
from lmexp.data import Bytes, Chat, HuggingFace, Preference, Prompts, load_tokenizer
from lmexp.data.sources import chat as chat_source
from lmexp.errors import UserError
from lmexp.run import Run
from tests.data.chats import calling, reply, talk
from tests.harness import read_metrics
from tests.tuning.support import saved_model, stock, write_lines

# Like Qwen3's, it has a switch for reasoning. It wants a call's arguments as a string.
TEMPLATE = (
    "{% set opening = '<think></think>' if enable_thinking is false else '' %}"
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ opening if m.role == 'assistant' }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments }}{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
)
SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"type": "function", "function": {"name": "wind", "parameters": {"type": "object"}}}]
RESULT = {"role": "tool", "content": "Force 4"}
TEMPLATED = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    Bytes().extended(TEMPLATE, ["<|im_start|>", "<|im_end|>"]).save(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


@pytest.fixture(scope="module")
def theirs(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def load(tmp_path, folder):
    def load(source, *records, suffix="jsonl", tokenizer=None, **options):
        path = write_lines(tmp_path / f"rows.{suffix}", records)
        if suffix == "csv":
            with path.open("w", newline="", encoding="utf-8-sig") as file:
                cells = (
                    [each if isinstance(each, str) else json.dumps(each) for each in row.values()] for row in records
                )
                csv.writer(file).writerows([records[0], *cells])
        options |= {} if source is Prompts else {"pack": False}
        return source(path=str(path), val_fraction=0, **options).load(tokenizer or load_tokenizer(folder))

    return load


def documents(row):
    """Each one's ids, and its targets."""
    places = np.split(np.arange(row.tokens), np.flatnonzero(row.positions[: row.tokens] == 0)[1:])
    return [(row.input_ids[each].tolist(), [id_ for id_ in row.targets[each] if id_ != IGNORED]) for each in places]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("columns", "messages", "options"),
    [
        ({"prompt": "Hi", "system": SYSTEM["content"]}, [SYSTEM, *talk("Hi")], {}),
        ({"prompt": talk("Hi"), "tools": TOOLS}, talk("Hi"), {"tools": TOOLS}),
        ({"prompt": "Hi", "chat_template_kwargs": {"enable_thinking": False}}, talk("Hi"), {"enable_thinking": False}),
        (
            {"prompt": [*talk("Hi"), calling(wind={"at": "sea"}), RESULT]},
            [*talk("Hi"), calling(wind='{"at": "sea"}'), RESULT],
            {},
        ),
    ],
)
def test_all_three_see_the_prompt_that_transformers_makes(load, theirs, columns, messages, options, suffix):
    prompt = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)
    yes, no = (theirs(f"{each}<|im_end|>\n")["input_ids"] for each in ("Yes", "No"))
    assert load(Prompts, columns, suffix=suffix).train[0].prompt == prompt
    chat = load(Chat, columns | {"completion": "Yes"}, suffix=suffix)
    assert documents(chat.train[0]) == [(prompt + yes, yes[:-1])]
    pairs = load(Preference, columns | {"chosen": "Yes", "rejected": "No"}, suffix=suffix)
    assert documents(pairs.train[0]) == [(prompt + yes, yes), (prompt + no, no)]
    assert not (chat.warnings or pairs.warnings)


@pytest.mark.parametrize(
    ("prompt", "shared", "expected"),
    [
        ([SYSTEM, *talk("Hi")], talk("", "Who?", "Me")[1:], [SYSTEM, *talk("Hi", "Who?", "Me")]),
        ("Hi", talk("", "Who?", "Me")[1:], talk("Hi", "Who?", "Me")),
        ([SYSTEM], talk("Hi"), [SYSTEM, *talk("Hi")]),
        (talk("Hi", "Who?"), talk("Me"), talk("Hi", "Who?", "Me")),
        ([SYSTEM, *talk("Hi")], talk("Hi"), [SYSTEM, *talk("Hi")]),
        (talk("Hi"), [SYSTEM, *talk("Hi")], [SYSTEM, *talk("Hi")]),
    ],
)
def test_a_side_goes_on_from_its_prompt_without_repeating_it(load, theirs, prompt, shared, expected):
    record = {"prompt": prompt, "chosen": [*shared, reply("Yes")], "rejected": [*shared, reply("No")]}
    whole = theirs.apply_chat_template([*expected, reply("Yes")], return_dict=False)
    assert documents(load(Preference, record).train[0])[0] == (whole, whole[-5:])
    assert documents(load(Chat, record, reply_column="chosen").train[0]) == [(whole, whole[-5:-1])]


def test_a_whole_string_keeps_its_tokens_and_a_message_stays_text(load, theirs):
    prompt, end = theirs(TEMPLATED)["input_ids"], theirs.convert_tokens_to_ids("<|im_end|>")
    assert load(Prompts, {"prompt": TEMPLATED}).train[0].prompt == prompt
    assert load(Prompts, {"prompt": TEMPLATED}, tokenizer=Bytes(), template="chatml").train[0].prompt == prompt
    pairs = load(Preference, {"prompt": TEMPLATED, "chosen": "A<|im_end|>\n", "rejected": "B<|im_end|>"})
    assert documents(pairs.train[0]) == [(prompt + each, each) for each in ([65, end, 10], [66, end])]
    assert not pairs.warnings
    assert load(Prompts, {"prompt": talk(TEMPLATED)}).train[0].prompt.count(end) == 1
    for source in (Prompts, Preference):
        with pytest.raises(UserError, match=r"rows.jsonl:1: this prompt is already under .* data.chat=false"):
            load(source, {"prompt": TEMPLATED, "chosen": "A", "rejected": "B"}, chat=True)


def test_a_string_has_one_start_token(load, tmp_path):
    from tokenizers.processors import TemplateProcessing

    backend = Bytes().extended(None, ["<s>"]).backend
    backend.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    backend.save(str(tmp_path / "plain.json"))
    rows = load(Prompts, {"prompt": "<s>A"}, {"prompt": "A"}, tokenizer=HuggingFace(str(tmp_path / "plain.json"))).train
    assert [row.prompt for row in rows] == [[257, 65]] * 2


@pytest.mark.parametrize("chat", [False, True])
def test_what_a_pair_does_not_use_is_counted(load, chat):
    record = {"prompt": "Hi", "chosen": "Yes", "rejected": "No", "rejected_model": "m"}
    others = {"note": "Two words", "gloss": "今天天气很好", "topic": "天气"}
    dataset = load(Preference, record | others, record | {"train": False}, chat=chat)
    assert len(dataset.train) == dataset.statistics["dropped_by_label"] == 1
    assert "Fields that nothing uses: 'note' (1), 'gloss' (1)." in dataset.warnings[-1]


@pytest.mark.parametrize(
    ("source", "columns"),
    [
        (Chat, {"completion": "chat", "input": "chat"}),
        (Preference, {"chosen": "Yes", "rejected": "No", "context": "chat"}),
        (Preference, {"chosen": "Yes", "rejected": "No", "system": "Be", "context": "chat"}),
        (Prompts, {"choices": ["Hi", "chat"]}),
    ],
)
def test_a_part_of_the_task_reaches_the_prompt_or_is_refused(load, source, columns):
    name = list(columns)[-1]
    with pytest.raises(UserError, match=f"rows.jsonl:1: the column '{name}' looks like part of the task"):
        load(source, {"prompt": "Hi"} | columns)
    assert len(load(source, {"prompt": "Hi"} | columns, ignore_fields=[name]).train) == 1
    assert len(load(source, {"prompt": "Hi, chat"} | columns).train) == 1


def test_strings_that_repeat_the_prompt_or_spell_turns_give_the_same_pair(load):
    def pair(before, chat, **columns):
        record = {"chosen": f"{before} Yes", "rejected": f"{before} No"} | columns
        return documents(load(Preference, record, chat=chat).train[0])

    assert pair("Q:", False, prompt="Q:") == pair("", False, prompt="Q:")
    assert bytes(pair("Hi!", False, prompt="Hi")[0][0][:9]) == b"HiHi! Yes"
    turns, record = "\n\nHuman: Hi\n\nAssistant:", {"prompt": "Hi", "chosen": "Yes", "rejected": "No"}
    expected = documents(load(Preference, record, chat=True).train[0])
    assert pair(turns, True) == pair("", True, prompt=turns) == pair("Hi", True, prompt="Hi") == expected
    with pytest.raises(UserError, match=r"Give the row a prompt, or set data.chat=false"):
        pair("Q:", True)


def test_pandas_columns_are_named_as_the_cause(load):
    with pytest.raises(UserError, match=r'rows.json:1: this JSON holds whole columns.*orient="records"'):
        load(Preference, {name: {"0": name, "1": "b"} for name in ("prompt", "chosen", "rejected")}, suffix="json")


def test_a_masked_reply_of_a_side_is_not_scored(load):
    def side(first):
        return [reply(first), *talk("And?"), reply("Oops", weight=0)]

    dataset = load(Preference, {"prompt": talk("Hi"), "chosen": side("Yes"), "rejected": side("No")})
    assert dataset.tokenizer.decode(documents(dataset.train[0])[0][1]) == "Yes<|im_end|>"


def test_what_a_prompt_does_not_show_is_counted(load, base):
    record = {"prompt": talk("Hi"), "tools": TOOLS, "chat_template_kwargs": {"effort": "low"}, "label": "7"}
    left_out, unused = load(Prompts, record, tokenizer=load_tokenizer(base)).warnings
    assert "leaves out in part: 1 of 1" in left_out and "'chat_template_kwargs.effort' (1)." in unused


def test_a_blank_cell_is_no_prompt_and_no_reason_to_leave_the_template(load):
    with pytest.raises(UserError, match=r"rows.csv:3: the prompt is empty"):
        load(Preference, *({"prompt": each, "chosen": "Tea", "rejected": "Toast"} for each in ("A", "")), suffix="csv")
    dataset = load(Prompts, *({"system": each, "prompt": "Hi"} for each in ("", "Be")), suffix="csv")
    assert dataset.tokenizer.decode(dataset.train[0].prompt) == TEMPLATED


def test_no_cache_of_another_version_serves(load, monkeypatch):
    record = {"prompt": TEMPLATED, "chosen": "Old", "rejected": "No"}
    with monkeypatch.context() as patch:
        patch.setattr(chat_source, "ROWS_VERSION", chat_source.ROWS_VERSION - 1)
        patch.setattr(Bytes, "encode_special", Bytes.encode)
        spelled = load(Preference, record).train[0].tokens
    assert load(Preference, record).train[0].tokens < spelled


def as_of_an_earlier_release(run, **changes):
    provenance = json.loads((run / "provenance.json").read_text())
    del provenance["rows_version"], provenance["grading_version"]
    (run / "provenance.json").write_text(
        json.dumps(provenance | {"fingerprints": provenance["fingerprints"] | changes})
    )


@pytest.mark.full
def test_a_run_whose_pairs_were_misread_says_so_and_forks(lmexp, hub):
    path = write_lines(lmexp.folder / "pairs.jsonl", [{"prompt": TEMPLATED, "chosen": "A", "rejected": "B"}])
    data = ["objective=dpo", "data=preference", f"data.path={path}", "data.val_fraction=0", "train.batch_size=1"]
    lmexp(*hub, *data, "train.steps=2", "train.stop_at=1", "run.dir=run")
    as_of_an_earlier_release(lmexp.folder / "run", train="of other rows")
    refusal = lmexp("resume", "run", status=2).output
    assert "It read some pairs wrongly" in refusal and "lmexp fork" in refusal
    lmexp("fork", "run", "run.dir=fork")
    write_lines(path, [{"prompt": "", "chosen": "Tea", "rejected": "Toast"}])
    refusal = lmexp("resume", "run", status=2).output
    assert "pairs.jsonl:1: the prompt is empty" in refusal and "lmexp fork" in refusal


@pytest.mark.full
def test_replies_end_at_the_generation_configs_stop_tokens(lmexp, hub, theirs):
    saved_model(model := lmexp.folder / "model")
    ids = theirs(TEMPLATED, return_tensors="pt")["input_ids"]
    stops = [256, *range(0, 256, 2)]
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}), encoding="utf-8-sig")
    written = stock(model).generate(ids, max_new_tokens=30, do_sample=False, eos_token_id=stops)[0, ids.size(1) :]
    assert len(written) < 30

    def greedy(name):
        return lmexp("generate", name, f"--prompt={TEMPLATED}", "--temperature=0", "--max-tokens=30", "--json").json

    assert greedy(model)["text"] == theirs.decode(written[:-1])
    path = write_lines(lmexp.folder / "prompts.jsonl", [{"prompt": TEMPLATED, "answer": 1000}])
    grpo = [*hub, f"model.name={model}", "objective=grpo", "data=prompts", f"data.path={path}", "data.val_fraction=0"]
    lmexp(*grpo, "objective.max_new_tokens=30", "train.batch_size=1", "train.steps=2", "train.stop_at=1", "run.dir=run")
    assert read_metrics(lmexp.folder / "run", "replies/length")[0] < 5
    (model / "generation_config.json").unlink()  # the run has kept it
    assert greedy("run")["text"] == theirs.decode(written[:-1])
    as_of_an_earlier_release(lmexp.folder / "run")
    refusal = lmexp("resume", "run", status=2).output
    assert "its reward now grades replies otherwise" in refusal
    assert "generation_config.json" in refusal and "lmexp fork" in refusal
    lmexp("fork", "run", "run.dir=fork")
    assert read_metrics(lmexp.folder / "fork", "replies/length")[1] < 5


def test_stop_tokens_belong_to_the_weights_tokenizer(tmp_path, hub, text, folder):
    saved_model(tmp_path, eos_token_id=[256, 7])
    (tmp_path / "generation_config.json").unlink()  # transformers then reads config.json
    experiment = [*hub, f"model.name={tmp_path}", *text]
    assert 7 in Run(compose([*experiment, "tokenizer=hf", f"tokenizer.name={folder}"])).tokenizer.stop_ids
    assert 7 not in Run(compose([*experiment, "tokenizer=chars"])).tokenizer.stop_ids
