import json
from types import SimpleNamespace

import pytest

from lmexp.config import compose
from lmexp.data import Bytes, Record, load_tokenizer
from lmexp.errors import UserError
from lmexp.objectives import ExactAnswer, Grpo, Pattern
from lmexp.run import Run
from tests.experiments import read_result
from tests.harness import read_metrics
from tests.tuning.conftest import assert_same_update, one_step_options, stock, write_lines

PROMPTS = [{"prompt": text, "answer": index} for index, text in enumerate(["one", "and two", "3", "then four"])]

RECORDING = """
import json
from lmexp.objectives import Grpo

class Recording(Grpo):
    def steps(self, steps, done):
        for batch, cursor in super().steps(steps, done):
            json.dump([row.targets[row.targets >= 0].tolist() for row in batch.rows], open("replies.json", "w"))
            json.dump([row.input_ids[: row.tokens].tolist() for row in batch.rows], open("rows.json", "w"))
            yield batch, cursor

def letters(record, reply, bonus: float = 0.0):
    return sum(map(str.isalpha, reply)) * (record["answer"] > 0) + bonus
"""


def grpo(hub, folder, *overrides, records=PROMPTS):
    data = ["data=prompts", f"data.path={write_lines(folder / 'prompts.jsonl', records)}", "data.val_fraction=0"]
    sizes = ["objective.group_size=4", "objective.max_new_tokens=60", "train.batch_size=4"]
    return [*hub, "objective=grpo", *data, *sizes, *overrides]


@pytest.mark.slow
@pytest.mark.parametrize("scales", [True, False])
def test_a_step_is_trls_on_the_same_replies(lmexp, hub, base, scales):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    (lmexp.folder / "mine.py").write_text(RECORDING)
    own = ["objective._target_=mine.Recording", "objective.reward._target_=mine.letters", "objective.reward.bonus=1"]
    experiment = grpo(hub, lmexp.folder, *own, f"objective.scale_rewards={scales}", "train.steps=1")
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
    config = GRPOConfig(**one_step_options(lmexp.folder, **sizes, scale_rewards="group" if scales else "none"))
    trainer = GRPOTrainer(
        stock(base), letters, config, Dataset.from_list(PROMPTS), processing_class=tokenizer, rollout_func=same_replies
    )
    trainer.train()
    assert_same_update(stock(lmexp.folder / "out"), trainer.model, stock(base))
    [record] = read_metrics(lmexp.folder / "run")
    assert record["rewards/mean"] == pytest.approx(trainer.state.log_history[0]["reward"])
    assert (record["rewards/equal_groups"], record["replies/cut_short"]) == (0.25, 1 - sum(stopped) / 16)
    assert record["replies/length"] == sum(map(len, replies)) / 16


@pytest.mark.slow
def test_the_toy_task_is_learnt(lmexp):
    assert "samples/best_reply at step 200" in lmexp("experiment=grpo_toy", "hw=cpu", "run.dir=run").output
    rewards = read_metrics(lmexp.folder / "run", "rewards/mean")
    assert rewards[0] < 0.05 and sum(rewards[-20:]) / 20 >= 0.6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "layout", "message"),
    [
        ("1 / 0", "parallel=single", "raised ZeroDivisionError"),
        ("float('nan')", "parallel=fsdp", "returned nan, and must return a finite number"),
        ("None", "parallel=tp", "returned None"),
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


def test_reasoning_that_the_prompt_opens_must_be_closed():
    objective, rows = Grpo(ExactAnswer()), []
    objective.policy = SimpleNamespace(dataset=SimpleNamespace(tokenizer=Bytes(), seq_len=64))
    for prompt in ("Sum?<think>\n", "Use <think> tags."):
        rows.append(SimpleNamespace(prompt=list(prompt.encode()), record=Record("", {"answer": 7})))

    def rewards(text):
        return [objective.validate([row], None, lambda *_, **__: [text])["val/reward"] for row in rows]

    assert (rewards("Try 7"), rewards("Try 6</think>7")) == ([0, 1], [1, 1])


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
        ("objective.group_size=1", None, "group_size"),
        ("parallel=ddp train.batch_size=3", None, "3 prompts does not divide among 2"),
        ("sync=diloco", None, "use sync=none"),
    ],
)
def test_bad_input_is_refused_before_launch(tmp_path, hub, overrides, record, message):
    with pytest.raises(UserError, match=message):
        Run(compose(grpo(hub, tmp_path, *overrides.split(), records=PROMPTS + [record] * bool(record)))).check()
