import asyncio
import json
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from omegaconf import OmegaConf
from torch.nn import functional

from lmexp import load
from lmexp.compare.measurement import check_alike
from lmexp.config import compose
from lmexp.contracts import Reply
from lmexp.data import Bytes, Record, load_tokenizer
from lmexp.errors import RunError, UserError
from lmexp.objectives import ExactAnswer, Grpo, Pattern
from lmexp.objectives.grading import Graded, Rewards
from lmexp.run import Run
from tests.experiments import read_result
from tests.harness import read_metrics
from tests.tuning.support import assert_same_update, made_by_peft, one_step_options, stock, with_peft, write_lines

PROMPTS = [{"prompt": text, "answer": index} for index, text in enumerate(["one", "and two", "3", "then four"])]

RECORDING = """
import json
from lmexp.objectives import Grpo

class Recording(Grpo):
    def steps(self, steps, done):
        for batch, cursor in super().steps(steps, done):
            replies = [row.input_ids[row.tokens - row.known["length"] : row.tokens] for row in batch.rows]
            json.dump([each.tolist() for each in replies], open("replies.json", "w"))
            json.dump([row.input_ids[: row.tokens].tolist() for row in batch.rows], open("rows.json", "w"))
            yield batch, cursor

def letters(record, reply, bonus: float = 0.0):
    return sum(map(str.isalpha, reply)) * (record["answer"] > 0) + bonus

def batch_letters(completion_ids, completions, answer, **others):
    return [sum(97 <= each < 123 for each in ids) if given else None for ids, given in zip(completion_ids, answer)]

class Cispo(Recording):
    def policy_loss(self, log_p, ratio, advantages):
        return -ratio.detach().clamp(max=1 + self.clip_high) * advantages * log_p

async def odd(prompts, completions, completion_ids, **others):
    return [None if ids[0] % 3 == 0 else ids[0] % 2 + len(prompt) for ids, prompt in zip(completion_ids, prompts)]
"""
NAMED = "objective.rewards.letters._target_=mine.batch_letters"
NAMED += " objective.rewards.odd._target_=mine.odd objective.rewards.odd.weight=3"
SINGLE = "objective.reward._target_=mine.letters objective.reward.bonus=1"
# Our overrides and TRL's options. The clips are narrow enough to act on the second step.
VARIANTS = {
    "scaled": (SINGLE, {}),
    "unscaled": (f"{SINGLE} objective.scale_rewards=false", {"scale_rewards": "none"}),
    "named rewards": (NAMED, {"reward_weights": [1.0, 3.0]}),
    "dapo": (
        f"{SINGLE} objective.updates=2 objective.clip_low=0.01 objective.clip_high=0.02 objective.mask_truncated=true "
        "objective.temperature=0.7 objective.kl_weight=2",
        {"num_iterations": 2, "epsilon": 0.01, "epsilon_high": 0.02, "mask_truncated_completions": True}
        | {"temperature": 0.7, "beta": 2.0, "use_bias_correction_kl": False},
    ),
    "own loss": (
        f"{SINGLE} objective._target_=mine.Cispo objective.updates=2 objective.clip_high=0.02",
        {"num_iterations": 2, "loss_type": "cispo", "epsilon_high": 1.02},
    ),
    "gspo": (
        f"{SINGLE} objective.updates=2 objective.ratio=sequence objective.clip_low=0.01 objective.clip_high=0.01",
        {"num_iterations": 2, "importance_sampling_level": "sequence", "epsilon": 0.01},
    ),
}


def grpo(hub, folder, *overrides, records=PROMPTS):
    data = ["data=prompts", f"data.path={write_lines(folder / 'prompts.jsonl', records)}", "data.val_fraction=0"]
    sizes = ["objective.group_size=4", "objective.max_new_tokens=60", "train.batch_size=4"]
    return [*hub, "objective=grpo", *data, *sizes, *overrides]


@pytest.mark.full
@pytest.mark.parametrize(("overrides", "options"), VARIANTS.values(), ids=VARIANTS)
def test_a_step_is_trls_on_the_same_replies(lmexp, hub, base, overrides, options):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    (lmexp.folder / "mine.py").write_text(RECORDING)
    steps = options.get("num_iterations", 1)
    own = ["objective._target_=mine.Recording", *overrides.split(), f"train.steps={steps}", "train.log_every=1"]
    experiment = grpo(hub, lmexp.folder, *own)
    lmexp("--config-dir", ".", *experiment, "run.dir=run")
    lmexp("export", "run", "out")
    replies, rows = (json.loads((lmexp.folder / name).read_text()) for name in ("replies.json", "rows.json"))
    ours, tokenizer, waiting = load_tokenizer(str(base)), AutoTokenizer.from_pretrained(base), {}
    stopped = [reply[-1] in ours.stop_ids for reply in replies]
    assert 0 < sum(stopped) < 16 and all(len(reply) == 60 or stop for reply, stop in zip(replies, stopped, strict=True))
    for row, reply in zip(rows, replies, strict=True):
        waiting.setdefault(ours.decode(row[: -len(reply)]), []).append(reply)

    def same_replies(prompts, trainer):
        chosen = [waiting[prompt].pop() for prompt in prompts]
        return {"prompt_ids": tokenizer(prompts)["input_ids"], "completion_ids": chosen, "logprobs": None}

    def letters(completion_ids, answer, **others):
        texts = [ours.decode([id_ for id_ in ids if id_ not in ours.stop_ids]) for ids in completion_ids]
        return [sum(map(str.isalpha, text)) * (each > 0) + 1.0 for text, each in zip(texts, answer, strict=True)]

    tokenizer.pad_token = tokenizer.eos_token
    sizes = {"num_generations": 4, "per_device_train_batch_size": 16, "max_completion_length": 60}
    config = GRPOConfig(**one_step_options(lmexp.folder, **sizes, **options, max_steps=steps))
    exec(RECORDING, mine := {})
    rewards = [mine["batch_letters"], mine["odd"]] if overrides == NAMED else letters
    trainer = GRPOTrainer(
        stock(base), rewards, config, Dataset.from_list(PROMPTS), processing_class=tokenizer, rollout_func=same_replies
    )
    trainer.eos_token_ids = list(ours.stop_ids)  # with the template's end of a turn
    trainer.train()
    assert_same_update(stock(lmexp.folder / "out"), trainer.model, stock(base))
    record, first, last = read_metrics(lmexp.folder / "run")[-1], *(trainer.state.log_history[each] for each in (0, -2))
    assert record["rewards/mean"] == pytest.approx(first["reward"])
    assert record["replies/cut_short"] == 1 - sum(stopped) / 16 and record["epoch"] == 1
    if overrides == NAMED:
        assert record["rewards/odd"] == pytest.approx(first["rewards/odd/mean"]) and record["rewards/unscored"] > 0
    else:
        assert record["rewards/equal_groups"] == 0.25
    assert steps == 1 or 0 < record["train/clipped"] < 1
    assert record.get("train/kl", 0) == pytest.approx(last.get("kl", 0), rel=1e-3)
    assert record["replies/length"] == sum(map(len, replies)) / 16


@pytest.mark.full
def test_the_toy_task_is_learnt(lmexp):
    assert "samples/best_reply at step 200" in lmexp("experiment=grpo_toy", "hw=cpu", "run.dir=run").output
    rewards = read_metrics(lmexp.folder / "run", "rewards/mean")
    assert rewards[0] < 0.05 and sum(rewards[-20:]) / 20 >= 0.6


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "layout", "message"),
    [
        ("1 / 0", "parallel=single", "raised ZeroDivisionError"),
        ("float('nan')", "parallel=fsdp", "returned nan, and must return a finite number"),
        ("'1'", "parallel=tp", "returned '1'"),
    ],
)
def test_a_bad_reward_saves_the_run_and_names_the_record(lmexp, hub, fault, layout, message):
    code = "calls = []\ndef reward(record, text):\n    calls.append(1)\n"
    code += f"    return {fault} if record['answer'] == 2 and len(calls) > 16 else len(text)\n"
    (lmexp.folder / "mine.py").write_text(code)
    experiment = grpo(hub, lmexp.folder, "objective.reward._target_=mine.reward", "objective.max_new_tokens=3", layout)
    error = lmexp("--config-dir", ".", *experiment, "train.steps=5", "run.dir=run", status=1).output
    assert "prompts.jsonl:3: for the reply" in error and message in error
    step = len(read_metrics(lmexp.folder / "run"))
    assert f"Saved step {step} first" in error and (lmexp.folder / "run" / "checkpoints" / f"step_{step}").is_dir()
    assert read_result(lmexp.folder / "run")["status"] == "failed"


def validated(objective, prompts, text):
    """By a model whose every reply is `text`."""

    def write(tokenizer, prompts, *_):
        return [Reply(list(text.encode()), text, True) for _ in prompts]

    dataset = SimpleNamespace(tokenizer=Bytes(), seq_len=64, chat=False)
    objective.policy = SimpleNamespace(dataset=dataset, strategy=SimpleNamespace(share=(0, 1), generate=write))
    rows = [
        SimpleNamespace(prompt=list(each.encode()), asked=each, record=Record("", {"answer": 7})) for each in prompts
    ]
    return objective.validate(rows, None, lambda *_, **__: [])["val/reward"]


def test_reasoning_that_the_prompt_opens_must_be_closed():
    def rewards(text):
        return [validated(Grpo(ExactAnswer()), [prompt], text) for prompt in ("Sum?<think>\n", "Use <think> tags.")]

    assert (rewards("Try 7"), rewards("Try 6</think>7")) == ([0, 1], [1, 1])


def test_validation_gives_a_reward_whole_batches():
    def batch_size(completions):
        return [len(completions)] * len(completions)

    assert validated(Grpo(batch_size, group_size=4), "abcde", "7") == (4 * 4 + 1) / 5


def test_an_async_reward_that_hangs_or_raises_is_an_error_and_no_number():
    async def judge(record, text):
        await asyncio.sleep(1e6 / int(text))

    for text, message in (("1", "outlasted objective.grading_timeout"), ("0", "ZeroDivisionError.*test_grpo.py")):
        with pytest.raises(RunError, match=message):
            validated(Grpo(judge, grading_timeout=0.1 if text == "1" else None), "a", text)


def test_lmexp_data_shows_and_checks_the_answers(lmexp, hub):
    def data(answer, status):
        records = [{"prompt": "2+2?", "answer": answer}]
        return lmexp("data", *grpo(hub, lmexp.folder, "train.batch_size=1", records=records), status=status).output

    assert "answer: 4 | four" in data(["Add. #### 4", "four"], status=0)
    assert "prompts.jsonl:1: answer must be text or a number" in data(float("nan"), status=2)


def test_a_pattern():
    assert [Pattern(r"^<a>\d+</a>")({}, text) for text in ("<a>12</a> so", " <a>12</a>")] == [1, 0]


def test_prompts_without_room_for_a_reply_are_dropped_and_counted(tmp_path, hub):
    dataset = Run(compose(grpo(hub, tmp_path, "data.seq_len=63"))).dataset
    assert [dataset.tokenizer.decode(row.prompt) for row in dataset.train] == ["one", "3"]
    assert dataset.statistics["dropped_too_long"] == 2 and "data.seq_len=63: 2 of 4 (50%)." in dataset.warnings[-1]
    row = Run(compose(grpo(hub, tmp_path, "data.system=Be"))).dataset.train[0]
    assert dataset.tokenizer.decode(row.prompt).endswith(
        "Be<|im_end|>\n<|im_start|>user\none<|im_end|>\n<|im_start|>assistant\n"
    )


def needs_solution(completions, solution, **others):
    return [0] * len(completions)


def weighted(record, text, weight=0.5):
    return weight


def test_async_rewards_overlap_and_conversations_get_messages():
    everyone = asyncio.Barrier(3)

    async def judge(record, text):
        await asyncio.wait_for(everyone.wait(), 10)
        return record["n"]

    async def length(completions):
        await asyncio.wait_for(everyone.wait(), 10)
        return [len(each[0]["content"]) for each in completions]

    rewards = Rewards(ExactAnswer(), {"judge": judge, "length": partial(length, weight=10)})
    replies = [Graded(Record("", {"n": n}), [{"role": "user"}], "x" * n, [], False) for n in (1, 2)]
    assert rewards.totals(rewards(replies, 2)).tolist() == [11, 22]


@pytest.mark.full
def test_trls_own_rewards_grade_strings_under_the_template_and_a_fork_drops_one(lmexp, hub):
    (lmexp.folder / "mine.py").write_text("from trl.rewards import *\noverlong = get_soft_overlong_punishment(4, 2)")
    named = [
        "objective.rewards.think._target_=mine.think_format_reward",
        "objective.rewards.long._target_=mine.overlong",
    ]
    options = ["data.chat=true", "objective.max_new_tokens=4", "objective.updates=4", "objective.show_every=2"]
    lmexp("--config-dir", ".", *grpo(hub, lmexp.folder, *named, *options), "train.steps=2", "run.dir=run")
    record = read_metrics(lmexp.folder / "run")[-1]
    assert record["rewards/think"] == 0 and -1 <= record["rewards/long"] < -0.5 and "samples/best_reply" in record
    lmexp("fork", "run", "objective.rewards.long=null", "train.steps=3", "run.dir=fork")
    assert "rewards/long" not in read_metrics(lmexp.folder / "fork")[-1]


@pytest.mark.parametrize(
    ("metric", "key", "compares"),
    [
        ("train/kl", "temperature", False),
        ("val/preference_loss", "_target_", False),
        ("val/rewards/a", "rewards.a.regex", False),
        ("val/rewards/a", "rewards.a.weight", True),
        ("val/rewards/a", "rewards.b.regex", True),
    ],
)
def test_scores_of_other_formulas_are_not_ranked(metric, key, compares):
    configs = (OmegaConf.to_container(OmegaConf.from_dotlist([f"objective.{key}={each}"])) for each in "12")
    with nullcontext() if compares else pytest.raises(UserError, match=key):
        check_alike({name: (config, {}) for name, config in zip("ab", configs, strict=True)}, metric, "")


def test_passes_over_the_prompts_take_a_step_for_each_update(tmp_path, hub):
    for length in ([], ["train.epochs=1"]):
        assert Run(compose(grpo(hub, tmp_path, "objective.updates=3", "train.batch_size=2", *length))).steps == 6


@pytest.mark.full
def test_the_reference_of_an_adapter_is_where_it_began(lmexp, hub, base):
    """A new one needs no second model. Each KL is of the weights after one step, against those before it."""
    (lmexp.folder / "mine.py").write_text(RECORDING)
    own = [*SINGLE.split(), "objective._target_=mine.Recording", "objective.kl_weight=1", "objective.updates=2"]
    made_by_peft(base, lmexp.folder / "trained")
    for name, start in (("new", []), ("old", ["init_from=trained"])):
        command = ["--config-dir", ".", *grpo(hub, lmexp.folder, *own, *start, "adapter=lora", "train.log_every=1")]
        assert ("teacher" in lmexp("plan", *command).stdout) == bool(start)
        lmexp(*command, "optimizer.lr=2", "train.steps=2", "train.stop_at=1", f"run.dir={name}")
        after, before = (
            load(lmexp.folder / name)[0],
            with_peft(base, lmexp.folder / "trained") if start else stock(base),
        )
        lmexp("resume", name)
        replies, rows = (json.loads((lmexp.folder / each).read_text()) for each in ("replies.json", "rows.json"))
        gaps = []
        for reply, ids in zip(replies, map(torch.tensor, rows), strict=True):
            both = after(ids[None])[0], before(ids[None]).logits[0]
            ours, theirs = (functional.cross_entropy(each[:-1], ids[1:], reduction="none") for each in both)
            gaps.append((ours - theirs)[-len(reply) :].detach())
        expected = (torch.cat(gaps).expm1() - torch.cat(gaps)).mean().item()
        assert expected > 1e-4
        assert read_metrics(lmexp.folder / name, "train/kl") == pytest.approx([0, expected], rel=1e-3, abs=1e-8)


@pytest.mark.parametrize(
    ("overrides", "record", "message"),
    [
        ("", {"prompt": "a"}, "prompts.jsonl:5: there is no column 'answer'.*objective.reward.column"),
        ("", {"question": "a"}, "prompts.jsonl:5: there is no column 'prompt'"),
        ("", {"prompt": ""}, "prompts.jsonl:5: prompt is empty"),
        ("data.chat=true", {"prompt": " ", "answer": 1}, "prompts.jsonl:5: prompt is empty"),
        ("", {"prompt": "a", "answer": "Three and four make 7."}, "prompts.jsonl:5: no reply could earn the reward"),
        ("", {"prompt": [{"role": "assistant", "content": "a"}]}, "prompts.jsonl:5: prompt ends with the assistant's"),
        (
            "objective.reward._target_=lmexp.objectives.Pattern objective.reward.regex='['",
            None,
            "not a regular expression",
        ),
        ("objective.reward._target_=textwrap.dedent", None, "must take two arguments"),
        (f"objective.rewards.a._target_={__name__}.needs_solution", None, "rewards.a must take.*'solution'"),
        (f"objective.rewards.a._target_={__name__}.weighted", None, "rename your own argument"),
        (f"objective.rewards._target_={__name__}.weighted", None, "holds components by name"),
        (f"objective.rewards.mean._target_={__name__}.needs_solution", None, "another name"),
        (
            "objective.rewards.a._target_=lmexp.objectives.ExactAnswer objective.rewards.a.weight=x",
            None,
            "finite number",
        ),
        (
            "objective.rewards.a._target_=lmexp.objectives.ExactAnswer objective.reward.column=prompt",
            None,
            "takes the place of objective.reward",
        ),
        ("objective.updates=2 train.batch_ramp=[{until:1,batch_size:2}]", None, "keeps its size"),
        ("objective.group_size=1", None, "group_size"),
        ("parallel=ddp train.batch_size=3", None, "3 prompts does not divide among 2"),
        ("sync=diloco", None, "use sync=none"),
    ],
)
def test_bad_input_is_refused_before_launch(tmp_path, hub, overrides, record, message):
    with pytest.raises(UserError, match=message):
        Run(compose(grpo(hub, tmp_path, *overrides.split(), records=PROMPTS + [record] * bool(record)))).check()
