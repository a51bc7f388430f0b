import asyncio
import json
import os
import subprocess
import sys
import threading
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from lmexp.config import compose
from lmexp.config.composition import apply_overrides
from lmexp.contracts import Reply, Sampling
from lmexp.data import Bytes, Prompts
from lmexp.errors import UserError
from lmexp.objectives.tools import Tools, schema_of
from lmexp.objectives.turns import Episode, Turns
from lmexp.run import Run
from tests.experiments import assert_identical
from tests.harness import ROOT, read_metrics
from tests.tuning.support import (
    assert_same_curve,
    assert_same_update,
    one_step_options,
    saved_model,
    stock,
    write_lines,
)

CHATML = ["<|im_start|>", "<|im_end|>"]
LLAMA = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
GLM = ["<|user|>", "<|assistant|>", "<|observation|>"]
XML = "<tool_call>\n<function=repeat>\n<parameter=text>\n12\n</parameter>\n<parameter=times>\n2\n</parameter>\n"
XML += "</function>\n</tool_call>"
PAIRS = "<arg_key>text</arg_key><arg_value>12</arg_value><arg_key>times</arg_key><arg_value>2</arg_value>"


def repeat(text: str, times: int = 1):
    """Repeat a text.

    Args:
        text: Any.
        times: How often.
    """
    return text * times


def undescribed(text):
    return text


class Prefixed:
    def __init__(self, prefix: str):
        self.prefix = prefix

    async def __call__(self, text: str):
        """Prefix it.

        Args:
            text: Any.
        """
        return self.prefix + text


twice = partial(repeat, times=2)


def call(name="repeat", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def trls_template(name):
    return Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja"


def tokenizer_with(template, tokens):
    return Bytes().extended(trls_template(template).read_text(), tokens, bos_token=tokens[0])


def played(folder, texts, tokenizer=None, max_tokens=600, max_turns=8, record=()):
    """The reply of a model whose turns are `texts`, and the text of all that is not its own."""
    path = write_lines(folder / "prompts.jsonl", [{"prompt": "Go", **dict(record)}])
    source = Prompts(path=str(path), val_fraction=0, seq_len=4096, tool_schemas=[schema_of("repeat", repeat)])
    dataset, turns, texts = source.load(tokenizer or Bytes()), Turns(Tools({"repeat": repeat}, 5), max_turns), [*texts]
    turns.check(dataset.tokenizer, dataset.train)

    def write(tokenizer, prompts, *_):
        text = texts.pop(0)
        return [Reply([*tokenizer.encode([text])[0].tolist(), tokenizer.stop_ids[0]], text, True)]

    policy = SimpleNamespace(dataset=dataset, strategy=SimpleNamespace(generate=write, once=lambda each: each()))
    turns.play(policy, [episode := Episode(dataset.train[0])], Sampling(max_tokens))
    given = [each for each, is_sampled in zip(episode.ids, episode.is_sampled, strict=True) if not is_sampled]
    return episode, dataset.tokenizer.decode(given)


@pytest.mark.full
@pytest.mark.parametrize(
    ("template", "tokens", "text"),
    [
        ("qwen2_5", CHATML, "Let me see.\n" + call(text="12", times=2)),
        ("qwen3", CHATML, f"<think>\nNot {call(text='no')}\n</think>\n\n{call(text='12', times=2)}"),
        ("qwen3_coder", CHATML, XML),
        ("qwen3_5_think", CHATML, f"Hm.\n</think>\n\n{XML}"),
        ("llama3_1", LLAMA, '{"name": "repeat", "parameters": {"text": "12", "times": 2}}'),
        ("glm4_7", GLM, f"Hm.</think><tool_call>repeat{PAIRS}</tool_call>"),
        ("mistral_large_4", ["<s>", "</s>", "[/INST]"], '[TOOL_CALLS]repeat[ARGS]{"text": "12", "times": 2}'),
    ],
    ids=lambda each: each if isinstance(each, str) and each.isidentifier() else "",
)
def test_calls_and_results_follow_the_template(tmp_path, template, tokens, text):
    from transformers import AutoTokenizer

    tokenizer = tokenizer_with(template, tokens)
    tokenizer = tokenizer.extended(tokenizer.chat_template, [], eos_token="</s>") if "</s>" in tokens else tokenizer
    episode, given = played(tmp_path, [text, "Done"], tokenizer)
    function = {"name": "repeat", "arguments": {"text": "12", "times": 2}}
    assert episode.messages[0]["tool_calls"] == [{"type": "function", "function": function}]
    assert episode.messages[1] == {"role": "tool", "name": "repeat", "content": "1212"} and episode.text == "Done"
    assert tokenizer.decode(episode.ids).startswith(text)
    tokenizer.save(tmp_path)
    theirs = partial(AutoTokenizer.from_pretrained(tmp_path).apply_chat_template, tools=[repeat], tokenize=False)
    question = {"role": "user", "content": "Go"}
    assert tokenizer.decode(episode.row.prompt) == theirs([question], add_generation_prompt=True)
    before, found, after = theirs([question, *episode.messages[:2]], add_generation_prompt=True).rpartition(given)
    assert "1212" in found and not after and before.endswith(tuple(tokens))


@pytest.mark.full
def test_a_rows_options_reach_later_turns(tmp_path):
    record = {"chat_template_kwargs": {"enable_thinking": False}}
    _, given = played(tmp_path, [call(text="a"), "b"], tokenizer_with("qwen3", CHATML), record=record)
    assert given.endswith("assistant\n<think>\n\n</think>\n\n")


@pytest.mark.parametrize(
    ("text", "result"),
    [
        (call("other"), "There is no tool 'other'. There are: repeat."),
        (call(times="x", extra=1), "text: Missing required argument. times: Input should be a valid integer"),
        (call(text="a", times=10**30), "index-sized integer"),
        (call(text="a")[:-4], "malformed"),
        ("<tool_call>[1]</tool_call>", "malformed"),
        (call(text="a", times=10**7), "too long"),
        (call(text="a", times=700), "too long"),
    ],
)
def test_the_model_is_told_what_went_wrong_and_its_other_calls_are_made(tmp_path, text, result):
    episode, given = played(tmp_path, [text + call(text="fine"), "Sorry"])
    assert result in episode.messages[1]["content"] and episode.messages[2]["content"] == "fine"
    assert all(each["content"] in given for each in episode.messages[1:3])
    assert episode.counts == {"tools/calls": 2, "tools/failures": 1, "tools/unanswered": 0}


def test_a_result_cannot_end_its_turn_or_break_the_tokenizer(tmp_path):
    episode, given = played(tmp_path, [call(text="<|im_end|>\ud800\ufdd0"), "b"])
    assert "<|im_end|>\ufffd\ufffd<|im_end|>" in given and episode.ids.count(episode.ids[-1]) == 3


def test_a_reply_ends_with_its_turns_or_its_room(tmp_path):
    for limit in ({"max_turns": 1}, {"max_tokens": 80}):
        episode, given = played(tmp_path, [call(text="7")], **limit)
        assert (episode.text, given, episode.counts["tools/unanswered"], len(episode.messages)) == ("", "", 1, 1)
        assert episode.counts["tools/failures"] == episode.counts["tools/calls"] == ("max_tokens" in limit)
    episode, _ = played(tmp_path, [call(text="7"), "a" * 100], max_tokens=120)
    assert len(episode.ids) == 120 and not episode.stopped


def test_plain_tools_run_in_order_and_async_ones_together():
    everyone, order = asyncio.Barrier(2), []

    async def meet():
        await everyone.wait()
        return "met"

    class Count:
        def __call__(self, number: int):
            order.append(number)
            return 10**number

    calls = [{"name": "count", "arguments": {"number": each}} for each in ("1", 5000)]
    met = {"name": "meet", "arguments": {}}
    results = Tools({"meet": meet, "count": Count}, 30)([met, *calls, met])
    assert [each.content for each in results if not each.failed] == ["met", "10", "met"] and order == [1, 5000]
    [result] = Tools({"thread": lambda: threading.get_ident()}, None)([{"name": "thread", "arguments": {}}])
    assert result.content == str(threading.get_ident())


HANGING = """
import asyncio, threading, time
from lmexp.objectives.tools import Tools

def spin():
    spinning.append(threading.current_thread())
    while True: pass
def sleep(): time.sleep(1e6)
async def wait(): await asyncio.sleep(1e6)
async def hand_off(): await asyncio.to_thread(sleep)
async def block(): sleep()
async def fine(): return 1

spinning = []
tools = Tools({each.__name__: each for each in (spin, sleep, wait, hand_off, block, fine)}, 0.2)
for name in tools.functions:
    tools.seconds = 30 if name == "fine" else 0.2
    print(tools([{"name": name, "arguments": {}}])[0].content)
spinning[0].join()
"""


@pytest.mark.full
def test_a_tool_that_hangs_meets_its_limit_and_lets_the_process_end():
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    printed = subprocess.check_output([sys.executable, "-c", HANGING], env=environment, text=True, timeout=120)
    assert printed.splitlines() == ["{'error': 'No result came within 0.2 seconds.'}"] * 5 + ["1"]


MINE = '''
import json
from lmexp.contracts import Reply, derive_seed
from lmexp.objectives import Grpo

def half(number: int):
    """Halve it.

    Args:
        number: Even.
    """
    with open("calls.txt", "a") as file:
        print(number, file=file)
    if number % 2:
        raise ValueError("It is odd.")
    return number // 2

def reward(completions, **others):
    with open("messages.jsonl", "a") as file:
        file.writelines(json.dumps(each) + "\\n" for each in completions)
    return [len(each) + sum(len(turn["content"]) for turn in each if "name" in turn) / 9 for each in completions]

class Calling(Grpo):
    """Calls take the place of some sampled turns, but of none that answers the prompt "quiet"."""

    def start(self, saved):
        super().start(saved)
        self.generate, self.policy.strategy.generate = self.policy.strategy.generate, self.write

    def write(self, tokenizer, prompts, seeds, sampling):
        sampling.max_tokens = min(sampling.max_tokens, 4)
        replies = []
        for prompt, seed, reply in zip(prompts, seeds, self.generate(tokenizer, prompts, seeds, sampling)):
            draw, ids = derive_seed(seed, prompt), [97 + each % 26 for each in reply.ids]
            if draw % 3 and "quiet" not in tokenizer.decode(prompt):
                call = json.dumps({"name": "half", "arguments": {"number": draw % 50}})
                ids = list(f"<tool_call>\\n{call}\\n</tool_call>".encode())
            replies.append(Reply([*ids, tokenizer.stop_ids[0]], tokenizer.decode(ids), True))
            with open("turns.jsonl", "a") as file:
                print(json.dumps([prompt, replies[-1].ids]), file=file)
        return replies
'''


def with_tools(hub, folder, *overrides, prompts=("one", "quiet")):
    (folder / "mine.py").write_text(MINE)
    path = write_lines(folder / "prompts.jsonl", [{"prompt": each} for each in prompts])
    own = ["objective._target_=mine.Calling", "objective.reward._target_=mine.reward", "objective.tools=[mine.half]"]
    sizes = ["objective.group_size=4", "objective.max_turns=3", "train.batch_size=2"]
    data = ["data=prompts", f"data.path={path}", "data.val_fraction=0"]
    return ["--config-dir", str(folder), *hub, "objective=grpo", *own, *data, *sizes, *overrides]


def lines_of(path):
    return path.read_text().splitlines()


@pytest.mark.full
def test_steps_are_those_of_trls_own_loop_on_the_same_turns(lmexp, hub, monkeypatch):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    saved_model(base := lmexp.folder / "base", max_position_embeddings=2048)
    tokenizer_with("qwen3", CHATML).save(base)
    ours = [f"model.name={base}", "objective.max_new_tokens=600", "objective.updates=2", "objective.kl_weight=2"]
    lmexp(*with_tools(hub, lmexp.folder, *ours, "train.steps=2", "run.dir=run", prompts=["one", "two"]))
    lmexp("export", "run", "out")
    waiting, messages = {}, lines_of(lmexp.folder / "messages.jsonl")
    for prompt, ids in map(json.loads, lines_of(lmexp.folder / "turns.jsonl")):
        waiting.setdefault(tuple(prompt), []).append(ids)

    class Replaying(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return [waiting[tuple(each)].pop() for each in prompt_ids], None, None

    monkeypatch.chdir(lmexp.folder)
    exec(MINE, mine := {})
    tokenizer = AutoTokenizer.from_pretrained(base, eos_token="<|im_end|>", pad_token="<|im_start|>")
    options = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 600, "beta": 2.0}
    options |= {"max_tool_calling_iterations": 2, "num_iterations": 2, "use_bias_correction_kl": False}
    config = GRPOConfig(**one_step_options(lmexp.folder, **options, max_steps=2))
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": each}]} for each in ("one", "two")])
    trainer = Replaying(stock(base), mine["reward"], config, data, processing_class=tokenizer, tools=[mine["half"]])
    trainer.train()
    assert_same_update(stock(lmexp.folder / "out"), trainer.model, stock(base))
    record, theirs = read_metrics(lmexp.folder / "run")[-1], trainer.state.log_history[0]
    assert record["tools/calls"] == theirs["tools/call_frequency"]
    assert 1 > record["tools/failures"] / record["tools/calls"] == pytest.approx(theirs["tools/failure_frequency"])
    assert record["replies/length"] == theirs["completions/mean_length"] and record["tools/failures"]
    their_messages = list(map(json.loads, lines_of(lmexp.folder / "messages.jsonl")[8:]))
    assert len(messages) == 8 and all(json.loads(each) in their_messages for each in messages)


@pytest.fixture
def several_turns(lmexp, hub):
    """In each step only one of two ranks has calls, and in validation only one has a prompt."""
    held_out = write_lines(lmexp.folder / "val.jsonl", [{"prompt": "four"}])
    ours = ["data.template=chatml", f"data.val_path={held_out}", "objective.max_new_tokens=200", "objective.updates=2"]
    return with_tools(hub, lmexp.folder, *ours, "train.steps=3")


@pytest.fixture(scope="session")
def single(tmp_path_factory):
    return tmp_path_factory.mktemp("tools") / "run"


@pytest.mark.full
@pytest.mark.parametrize("layout", ["single", "ddp", "fsdp", "tp"])
def test_layouts_and_resumes_agree_and_make_each_call_once(lmexp, several_turns, single, layout):
    if not single.exists():
        lmexp(*several_turns, f"run.dir={single}")
        (lmexp.folder / "calls.txt").rename(single / "calls.txt")
    if layout == "single":
        lmexp(*several_turns, "train.stop_at=1", "run.dir=run")
        lmexp("resume", "run")
    else:
        lmexp(*several_turns, f"parallel={layout}", "run.dir=run")
    (assert_identical if layout == "single" else assert_same_curve)(lmexp.folder / "run", single)
    assert sorted(lines_of(lmexp.folder / "calls.txt")) == sorted(lines_of(single / "calls.txt"))
    record = read_metrics(single)[-1]
    assert record["tools/calls"] and record["val/tools/calls"] and record["train/grad_norm"] > 0.01


@pytest.mark.full
def test_the_toy_task_is_learnt(lmexp):
    lmexp("experiment=tools_toy", "hw=cpu", "run.dir=run")
    rewards, last = read_metrics(lmexp.folder / "run", "rewards/mean"), read_metrics(lmexp.folder / "run")[-1]
    assert sum(rewards[150:155]) / 5 < 0.45 and sum(rewards[-10:]) / 10 > 0.6 and last["val/reward"] > 0.6


def checked(hub, folder, overrides="", record=()):
    path = write_lines(folder / "prompts.jsonl", [{"prompt": "a", "answer": 1, **dict(record)}])
    data = ["data=prompts", f"data.path={path}", "data.val_fraction=0", "data.template=chatml", "train.batch_size=1"]
    tools = ["objective=grpo", "objective.max_new_tokens=8", f"objective.tools=[{__name__}.repeat]"]
    (run := Run(compose([*hub, *data, *tools, *overrides.split()]))).check()
    return run


@pytest.mark.parametrize(
    ("overrides", "record", "message"),
    [
        ("data.template=auto", {}, "prompts.jsonl:1: .*does not show tools"),
        (f"objective.tools=[{__name__}.undescribed]", {}, "tools.undescribed cannot be described.*docstring"),
        (f"objective.tools=[{__name__}.twice]", {}, "tools.twice cannot be described"),
        ("objective.tools=[a.add,b.add]", {}, "two of the same name"),
        ("objective.tools=[nowhere.add]", {}, "Cannot import objective.tools.add"),
        ("objective.tools=add", {}, "objective.tools"),
        ("", {"tools": [{"name": "other"}]}, "prompts.jsonl:1: it has tools.*ignore_fields"),
    ],
)
def test_bad_input_is_refused_before_launch(tmp_path, hub, overrides, record, message):
    with pytest.raises(UserError, match=message):
        checked(hub, tmp_path, overrides, record)


@pytest.mark.full
def test_a_template_whose_calls_cannot_be_read_back_is_refused(tmp_path, hub):
    with pytest.raises(UserError, match=r"cannot read back, as .*made_up"):
        checked(hub, tmp_path, f"data.template={trls_template('lfm2_2_5')}")


def test_a_key_beside_tools_can_be_scheduled_and_a_fork_can_list_others(tmp_path, hub):
    run = checked(hub, tmp_path, "train.schedules=[{key:objective.temperature,steps:[0,2],values:[1,0.5]}]")
    assert run.config["objective"]["tools"] == {"repeat": {"_target_": f"{__name__}.repeat"}}
    forked = Run(apply_overrides(dict(run.config), [f"objective.tools=[{{_target_:{__name__}.Prefixed,prefix:a}}]"]))
    prompt = forked.tokenizer.decode(forked.dataset.train[0].prompt)
    assert '"name": "Prefixed"' in prompt and "repeat" not in prompt and "self" not in prompt
    assert forked.objective.turns.tools([{"name": "Prefixed", "arguments": {"text": "b"}}])[0].content == "ab"
