import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmexp.contracts import IGNORED
from lmexp.data import Bytes, Chars, Chat, HuggingFace, chat_prompt, load_tokenizer
from lmexp.data.chat.conversations import ChatRow
from lmexp.data.chat.encoding import ChatEncoder
from lmexp.data.chat.messages import Conversation
from lmexp.data.packing import best_fit
from lmexp.errors import UserError
from tests.data.chats import END, ids_of, talk, text_of
from tests.data.support import plain, seeded, target_text

# In the manner of Llama 2: a start token, no header for replies, and the system text inside a user's turn.
BRACKETS = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{{ messages[0].content if loop.first and messages[0].role == 'system' }}{{ m.content }} [/INST]"
    "{% else %}{% generation %}{{ m.content | trim }}{{ eos_token }}{% endgeneration %}"
    "{% endif %}{% endfor %}"
)


@pytest.fixture(scope="module")
def smol():
    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return HuggingFace(name), AutoTokenizer.from_pretrained(name)


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        "gsm8k_chat_train.jsonl",
        "gsm8k_chat_validation.jsonl",
        "toy_chat_fine_tuning.jsonl",
        "sharegpt_dummy_conversation.json",
        "drone_training.jsonl",
    ],
)
def test_real_files_equal_the_template_in_transformers(name, smol, real_data):
    ours, theirs = smol
    assert theirs.pad_token == theirs.eos_token == END
    path, template = real_data / "chat" / name, "chatml" if "drone" in name else "auto"
    dataset = Chat(path=str(path), template=template, seq_len=None, pack=False, val_fraction=0).load(ours)
    rows = (
        json.loads(path.read_text()) if path.suffix == ".json" else list(map(json.loads, path.read_text().splitlines()))
    )
    for row, raw in zip(dataset.train, rows, strict=True):
        messages = raw.get("messages") or talk(*(turn["value"] for turn in raw["conversations"]))
        replies = [message.get("content", "") for message in messages if message["role"] == "assistant"]
        for call in messages[-1].get("tool_calls", ()):
            function = call["function"]
            function["arguments"] = json.loads(function["arguments"])
            replies[-1] += f"<tool_call>\n{json.dumps(function, ensure_ascii=False)}\n</tool_call>"
        source = dataset.tokenizer.chat_template if template == "chatml" else None
        assert ids_of(row) == theirs.apply_chat_template(messages, raw.get("tools"), chat_template=source)["input_ids"]
        assert target_text(ours, row) == [reply + END for reply in replies]
    assert not dataset.warnings


@pytest.mark.full
def test_a_template_that_drops_tool_calls_is_refused(smol, real_data):
    with pytest.raises(UserError, match=r"drone_training.jsonl:1: .*drop this row's tool calls.*chatml"):
        Chat(path=str(real_data / "chat/drone_training.jsonl")).load(smol[0])


@pytest.mark.parametrize(
    ("template", "end"), [("chatml", END), ("instructlab", "<|endoftext|>"), (BRACKETS, "</s>")], ids=range(3)
)
def test_echoes_and_start_tokens(template, end, tokenizer_folder, load, tmp_path):
    from transformers import AutoTokenizer

    messages = [{"role": "system", "content": "same"}, *talk("same", "same", "assistant", "assistant")]
    dataset = load([{"messages": messages}], HuggingFace(str(tokenizer_folder)), template=template)
    tokenizer, row = dataset.tokenizer, dataset.train[0]
    tokenizer.save(tmp_path / "saved")
    theirs = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert ids_of(row) == theirs.apply_chat_template(messages)["input_ids"]
    assert ids_of(row).count(theirs.bos_token_id) == (template == BRACKETS)
    assert target_text(tokenizer, row) == ["same" + end, "assistant" + end]
    assert tokenizer.stop_ids[0] == theirs.convert_tokens_to_ids(end)
    prompt = theirs.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    assert chat_prompt(tokenizer, messages[:-1]) == prompt


WORDS = st.lists(
    st.sampled_from(["a", " ", "\n", END, "<|im_start|>", "assistant", "é", "{{ x }}", "${x}"]), max_size=5
).map("".join)


@seeded
@given(st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=3))
def test_exactly_the_replies_are_learnt_whatever_they_spell(exchanges):
    tokenizer = Chat(path="", template="chatml").with_template(Bytes(), "chatml", [], [])
    start, end = 257, 258
    expected = []
    for question, reply in exchanges:
        expected += [(id_, False) for id_ in [start, *f"user\n{question}".encode(), end, 10, start, *b"assistant\n"]]
        expected += [*((id_, True) for id_ in [*reply.encode(), end]), (10, False)]
    conversation = Conversation(talk(*(text for pair in exchanges for text in pair)))
    chat = ChatEncoder(tokenizer).row(ChatRow(conversation, {}, True, []))
    assert list(zip(chat.ids.tolist(), chat.loss_mask.tolist(), strict=True)) == expected


def test_the_formats_agree(load):
    parts = [{"type": "text", "text": "Add\n\n"}, {"type": "text", "text": "1 1"}]
    dataset = load(
        [
            {"messages": talk("Add\n\n1 1", "2")},
            {
                "Messages": [
                    {"role": "User", "content": parts},
                    {"Role": "ASSISTANT", "content": "2", "tool_calls": None},
                ],
                "tools": None,
            },
            {"messages": json.dumps(talk("Add\n\n1 1", "2"))},
            {
                "conversations": [{"from": "Human", "value": "Add\n\n1 1"}, {"from": "gpt", "value": "2"}],
                "messages": None,
            },
            {"instruction": "Add", "input": "1 1", "output": "2"},
            {"instruction": "Add\n\n1 1", "input": None, "output": "2", "id": 7},
            {"prompt": "Add\n\n1 1", "completion": "2"},
            {"prompt": talk("Add\n\n1 1"), "completion": talk("", "2")[1:]},
        ]
    )
    assert text_of(dataset) == f"<|im_start|>user\nAdd\n\n1 1{END}\n<|im_start|>assistant\n2{END}\n"
    assert plain(dataset.train) == plain(dataset.train[:1]) * 8


def test_replies_inside_a_prompt_or_of_weight_zero_are_not_learnt(load):
    messages = talk("a", "b", "c", "d")
    weighted = [messages[0], messages[1] | {"weight": 0}, *messages[2:]]
    dataset = load([{"prompt": messages[:3], "completion": "d"}, {"messages": weighted}])
    assert [target_text(dataset.tokenizer, row) for row in dataset.train] == [["d" + END]] * 2


def test_tools_under_chatml(load):
    calls = [{"function": {"name": "add", "arguments": '{"a": 1}'}}, {"name": "stop", "arguments": {}}]
    messages = [
        *talk("Go"),
        {"role": "assistant", "content": "Sure.", "tool_calls": calls},
        {"role": "tool", "content": "1"},
    ]
    dataset = load([{"messages": messages, "tools": [{"name": "add"}]}])
    assert text_of(dataset).startswith(f'<|im_start|>system\n<tools>\n{{"name": "add"}}\n</tools>{END}\n')
    assert target_text(dataset.tokenizer, dataset.train[0]) == [
        'Sure.\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
        f'\n<tool_call>\n{{"name": "stop", "arguments": {{}}}}\n</tool_call>{END}'
    ]


def test_instructlab(load):
    rows = [
        [{"role": "system", "content": "S"}, *talk("a", "b", "c", "d")],
        [{"role": "pretraining", "content": "text"}],
    ]
    dataset = load([{"messages": messages} for messages in rows], template="instructlab")
    assert (
        text_of(dataset) == "<|system|>\nS\n<|user|>\na\n<|assistant|>\nb<|endoftext|>\n"
        "<|user|>\nc\n<|assistant|>\nd<|endoftext|>"
    )
    assert target_text(dataset.tokenizer, dataset.train[1]) == ["ext<|endoftext|>"]
    assert dataset.tokenizer.vocab_size == 257 + 4
    assert dataset.tokenizer.named_tokens["pad_token"] == "<|pad|>"
    with_tools = load([{"messages": rows[0], "tools": [{"name": "add"}]}], template="instructlab")
    assert "leaves out in part: 1" in with_tools.warnings[0]


def test_the_last_reply_may_end_in_its_own_way(load):
    template = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{{ '<|done|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}"
    )
    dataset = load([{"messages": talk("a", "b", "c", "d")}], template=template)
    assert target_text(dataset.tokenizer, dataset.train[0]) == ["b<|end|>", "d<|done|>"]


def test_reasoning_is_learnt_where_the_template_shows_it(load):
    template = (
        "{% for m in messages %}<|{{ m.role }}|>"
        "{% if m.role == 'assistant' %}<think>{{ m.reasoning }}</think>{% endif %}"
        "{{ m.content }}<|end|>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    )
    dataset = load(
        [{"messages": [*talk("a"), {"role": "assistant", "content": "b", "reasoning": "hm"}]}], template=template
    )
    assert target_text(dataset.tokenizer, dataset.train[0]) == ["<think>hm</think>b<|end|>"]
    assert dataset.tokenizer.vocab_size == 257 + 4


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", "no end-of-turn token"),
        ("{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}<|end|>", "no end-of-turn token"),
        ("{% for m in messages %}{{ m.content }}{{ m.content }}<|end|>{% endfor %}", "exactly once"),
        ("{% for m in messages %}{{ m.content | length }}:{{ m.content }}<|end|>{% endfor %}", "before a reply"),
        ("{% for m in messages %}{{ m.content }}<|end|>{{ m.content | length }}{% endfor %}", "after a reply"),
        ("{% for m in messages | reverse %}{{ m.content }}<|end|>{% endfor %}", "reorders"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages", "not Jinja"),
        ("chatlm", "auto, chatml, instructlab"),
    ],
)
def test_a_template_that_cannot_be_masked_is_refused(template, cause, load):
    with pytest.raises(UserError, match=cause):
        load([{"messages": talk("one", "two", "three", "four")}], template=template)


def test_a_header_that_merges_with_its_reply_is_refused(tokenizer_folders, load):
    template = "{% for m in messages %}se{{ m.content }}{{ eos_token }}{% endfor %}"
    with pytest.raises(UserError, match="both a role's header"):
        load([{"messages": talk("a", "lf")}], HuggingFace(str(tokenizer_folders["byte_level"])), template=template)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "a", "answer": "b"}, "needs messages.*'question', 'answer'"),
        ({"messages": {"role": "user"}}, "must be a list"),
        ({"messages": ["hello"]}, "must be an object"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, "role 'asistant'"),
        ({"messages": [{"role": "assistant"}]}, "no content"),
        ({"messages": talk("a", 5)}, "content must be text"),
        ({"messages": talk([{"type": "image_url"}], "b")}, "text parts"),
        ({"messages": talk("a", "\ufdd1")}, r"U\+FDD1"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}]}, "not valid JSON"),
        ({"messages": [{"role": "assistant", "tool_calls": [5]}]}, "needs a name"),
        ({"instruction": "a"}, "no column 'output'"),
        ({"prompt": "a", "completion": None}, "no content"),
    ],
)
def test_a_malformed_row_is_named(row, cause, load):
    with pytest.raises(UserError, match=rf"chat\.jsonl:2: .*{cause}"):
        load([{"messages": talk("a", "b")}, row])


def test_long_conversations_are_dropped_or_cut_and_counted(load):
    rows = [{"messages": talk(*turns)} for turns in (["a", "b"], ["a", "b" * 50], ["a" * 50, "b"], ["a"])]
    dropped, cut = (load(rows, seq_len=30, overlong=overlong) for overlong in ("drop", "truncate"))
    names = ("dropped_too_long", "truncated", "dropped_without_reply")
    assert [[dataset.statistics[name] for name in names] for dataset in (dropped, cut)] == [[2, 0, 1], [1, 1, 1]]
    assert (len(dropped.warnings), len(cut.warnings)) == (2, 3)
    assert dropped.statistics["length_quantiles"]["max"] == 72
    assert [target_text(cut.tokenizer, row) for row in cut.train] == [["b" + END], ["b" * 10]]
    with pytest.raises(UserError, match=r"nothing to learn.*3 of 3 \(100%\).*set data.seq_len=72"):
        load(rows, seq_len=22)
    with pytest.raises(UserError, match=r"nothing to learn.*no conversation has a reply"):
        load(rows[-1:])


def test_packing_keeps_each_conversation_as_it_is_alone(load):
    rows = [{"messages": talk("q" * (number % 7), "r" * number)} for number in range(40)]
    alone, packed = (load(rows, seq_len=150, pack=pack, val_fraction=0.1) for pack in (False, True))
    assert (alone.isolated, packed.isolated) == (False, True)
    assert (len(alone.train), len(alone.validation)) == (36, 4)
    assert packed.statistics["padding_fraction"] < 0.1

    def conversations(rows):
        for row in rows:
            starts = np.flatnonzero(row.positions[: row.tokens] == 0)[1:]
            for ids, targets, positions in zip(
                *(np.split(array[: row.tokens], starts) for array in row[:3]), strict=True
            ):
                assert positions.tolist() == list(range(len(ids))) and targets[-1] == IGNORED
                yield ids.tolist(), targets.tolist()

    assert sorted(conversations(packed.train)) == sorted(conversations(alone.train))
    assert sorted(conversations(packed.validation)) == sorted(conversations(alone.validation))


@seeded
@given(st.lists(st.integers(1, 20), min_size=1, max_size=40), st.integers(20, 50))
def test_rows_never_overflow_and_no_two_would_fit_in_one(lengths, capacity):
    filled = np.sort(np.bincount(best_fit(np.array(lengths), capacity), lengths))
    assert filled[0] > 0 and filled[-1] <= capacity
    assert len(filled) == 1 or filled[0] + filled[1] > capacity


@pytest.mark.parametrize("make", [Bytes, Chars])
def test_the_saved_tokenizer_gives_the_same_data(make, load, tmp_path):
    rows = [{"messages": talk("é\n", "日本")}]
    first = load(rows, make(), template="auto")
    assert "given ChatML" in first.warnings[0]
    first.tokenizer.save(tmp_path / "saved")
    again = load(rows, load_tokenizer(tmp_path / "saved"), template="auto")
    assert target_text(again.tokenizer, again.train[0]) == ["日本" + END]
    assert (again.fingerprints, again.tokenizer.fingerprint) == (first.fingerprints, first.tokenizer.fingerprint)


def test_a_changed_template_file_changes_the_rows(load, tmp_path):
    path, texts = tmp_path / "mine.jinja", []
    for mark in ":=":
        path.write_bytes(
            f"\ufeff{{% for m in messages %}}\r\n{mark}{{{{ m.content }}}}<|end|>{{% endfor %}}\r\n".encode()
        )
        texts.append(text_of(load([{"messages": talk("a", "b")}], template=str(path))))
    assert texts == [":a<|end|>:b<|end|>", "=a<|end|>=b<|end|>"]


def test_a_prompt_needs_a_template():
    with pytest.raises(UserError, match="no chat template"):
        chat_prompt(Bytes(), talk("a"))
