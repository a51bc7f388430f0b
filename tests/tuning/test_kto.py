import csv

import numpy as np
import pytest
import torch

from lmexp.config import compose
from lmexp.contracts import IGNORED
from lmexp.data import Preference, load_tokenizer, whole_row
from lmexp.data.order import BatchSizes, rows_of_step
from lmexp.errors import UserError
from lmexp.objectives.kto import labels_of, mismatches
from lmexp.objectives.pairs import documents_in
from lmexp.run import Run
from tests.data.chats import talk
from tests.harness import read_metrics
from tests.tuning.support import (
    assert_same_update,
    labelled,
    one_step_options,
    pairs,
    reply_log_probability,
    stock,
    write_lines,
)

ROW = {"prompt": "Hi", "completion": " there", "label": True}


def kto(hub, path, *overrides):
    return [*hub, "objective=kto", "data=preference", f"data.path={path}", "data.val_fraction=0", *overrides]


def as_messages(record):
    asked, reply = talk(record["prompt"], record["completion"].strip())
    return record | {"prompt": [asked], "completion": [reply]}


@pytest.fixture
def load(tmp_path, base):
    def load(*records, path=None, **options):
        source = Preference(path=str(path or write_lines(tmp_path / "rows.jsonl", records)), val_fraction=0, pack=False)
        vars(source).update(options)
        return source.load(load_tokenizer(str(base)))

    return load


@pytest.mark.full
@pytest.mark.parametrize(("form", "pack"), [(dict, True), (as_messages, False)])
def test_two_steps_are_trls(lmexp, hub, base, form, pack):
    """The KL estimate is 0 in the first step. TRL is given the order of the second, which decides the mismatches."""
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import KTOConfig, KTOTrainer

    records = [form(each | {"prompt": f"{number} {each['prompt']}"}) for number, each in enumerate(labelled(8))]
    experiment = kto(hub, write_lines(lmexp.folder / "rows.jsonl", records), "data.seq_len=128", f"data.pack={pack}")
    run = Run(compose(experiment))
    rows = len(run.dataset.train)
    assert (rows < 8) == pack
    weights = {"desirable_weight": 1.3, "undesirable_weight": 0.7, "beta": 0.2}
    options = [f"objective.{name}={value}" for name, value in weights.items()]
    lmexp(*experiment, *options, f"train.batch_size={rows}", "train.steps=2", "run.dir=run")
    lmexp("export", "run", "out")

    second = documents_in(rows_of_step(run.dataset.train, 2, BatchSizes(rows), run.config["seed"]))
    order = [int(next(filter(str.isdigit, run.tokenizer.decode(each.input_ids.tolist())))) for *_, each in second]
    config = KTOConfig(**one_step_options(lmexp.folder, per_device_train_batch_size=8, max_steps=2), **weights)
    shuffled = list(Dataset.from_dict({"place": range(8)}).shuffle(seed=config.seed)["place"])
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.eos_token
    data = Dataset.from_list([records[order[place]] for place in np.argsort(shuffled)])
    trainer = KTOTrainer(stock(base), stock(base), args=config, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    assert_same_update(stock(lmexp.folder / "out"), trainer.model, stock(base))
    ours, theirs = read_metrics(lmexp.folder / "run")[-1], trainer.state.log_history[1]
    assert ours["train/kl"] == pytest.approx(theirs["kl"], rel=1e-4) and theirs["kl"] > 0.05
    for key in ("rewards/chosen", "rewards/rejected", "rewards/margins"):
        assert ours[key] == pytest.approx(theirs[key], rel=1e-4, abs=1e-5), key


@pytest.mark.full
def test_pairs_train_as_their_replies_do_and_validation_follows_the_formula(lmexp, hub, base):
    def unpaired(records):
        sides = [(each, side) for each in records for side in ("chosen", "rejected")]
        return [{"prompt": each["prompt"], "completion": each[side], "label": side == "chosen"} for each, side in sides]

    # With two prompts, any reply to the other one is a mismatch, and the mean is the same in any order.
    trained, held = (
        [each | {"prompt": prompt} for prompt, each in zip(prompts, pairs(2, seed), strict=True)]
        for seed, prompts in enumerate([("A:", "B:"), ("C:", "D:")])
    )
    for name, form, rows in (("pairs", list, 2), ("single", unpaired, 4)):
        paths = [write_lines(lmexp.folder / f"{name}{n}.jsonl", form(each)) for n, each in enumerate([trained, held])]
        options = [f"data.val_path={paths[1]}", "data.pack=false", f"train.batch_size={rows}", "train.steps=2"]
        lmexp(*kto(hub, paths[0], *options), f"run.dir={name}")
    of_pairs, ours = (read_metrics(lmexp.folder / name)[-1] for name in ("pairs", "single"))
    for key in ("train/loss", "train/kl", "train/grad_norm", "rewards/margins", "val/preference_loss", "val/margin"):
        assert of_pairs[key] == pytest.approx(ours[key], rel=1e-4, abs=1e-5), key

    lmexp("export", "single", "out")
    tuned, start, tokenizer = stock(lmexp.folder / "out"), stock(base), load_tokenizer(str(base))

    @torch.no_grad()
    def gains(prompts, side):
        texts = [(tokenizer, prompt, each[side]) for prompt, each in zip(prompts, held, strict=True)]
        return torch.stack([(reply_log_probability(tuned, *e) - reply_log_probability(start, *e)).sum() for e in texts])

    good, bad = (gains(["C:", "D:"], side) for side in ("chosen", "rejected"))
    z = torch.cat([gains(["D:", "C:"], side) for side in ("chosen", "rejected")]).mean().clamp(min=0)
    expected = {
        "val/preference_loss": (1 - (0.1 * torch.cat([good - z, z - bad])).sigmoid()).mean().item(),
        "val/margin": 0.1 * (good - bad).mean().item(),
        "val/preference_accuracy": (good[:, None] > bad).float().mean().item(),
    }
    for scores in (ours, lmexp("eval", "single", "--json").json):
        assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("prompts", ["aabbcc", "abcabc", "aaabbc", "abcdef", "aaaab", "aa"])
def test_no_reply_is_mismatched_with_its_own_prompt(prompts):
    ids = [np.array([ord(prompt), number, number]) for number, prompt in enumerate(prompts)]
    found = mismatches([whole_row([(each, np.arange(3) > 0)], 3) for each in ids], limit=2)
    replies = [int(each[1]) for each, _ in found.values()]
    assert all(chr(each[0]) == prompts[own] != prompts[each[1]] for own, (each, _) in found.items())
    assert all(mask.tolist() == [False, True] for _, mask in found.values())
    assert len(set(replies)) == len(replies) == min(len(prompts), 2 * (len(prompts) - prompts.count("a")))


def test_labels_are_read_as_people_save_them(load, tmp_path):
    spellings = [True, False, "True", "false", 1, 0, 1.0, 0.0, "1", "0", " TRUE", "No"]
    records = [ROW | {"prompt": f"Hi {number}", "label": each} for number, each in enumerate(spellings)]
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Prompt", "Completion", "Label"], *(each.values() for each in records)])
    datasets = load(*records), load(path=tmp_path / "rows.csv")
    assert [labels_of(each.train).tolist() for each in datasets] == [[True, False] * 6] * 2
    assert load(*records[:-1], records[-1] | {"label": True}).fingerprints != datasets[0].fingerprints


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Hi", "completion": "!"}, "there is no column 'label'"),
        (ROW | {"label": None}, "label is empty"),
        (ROW | {"label": ""}, "label is empty"),
        (ROW | {"label": -1}, "label is -1, and must be true or false"),
        (ROW | {"label": 0.5}, "label is 0.5"),
        (ROW | {"label": "good"}, "label is 'good'"),
        (ROW | {"completion": None}, "completion is empty"),
        (ROW | {"prompt": " "}, "the prompt is empty"),
        ({"prompt": "Hi", "label": True}, "there is no column 'completion'"),
        ({"messages": talk("Hi"), "label": True}, "the label is of no reply"),
        (pairs(1)[0], "there is no column 'label'"),
    ],
)
def test_a_bad_row_is_named_by_its_line(load, record, message):
    with pytest.raises(UserError, match=f"rows.jsonl:2: {message}"):
        load(ROW, record, chat="messages" in record)


def test_the_label_of_a_whole_conversation_is_of_its_last_reply(load):
    turns = talk("Hi", "Hello", "Tea?", "No")
    whole = load({"messages": turns, "kto_tag": False})
    apart = load({"prompt": turns[:-1], "completion": turns[-1:], "label": False})
    assert whole.fingerprints == apart.fingerprints
    [row] = whole.train
    assert whole.tokenizer.decode(row.targets[row.targets != IGNORED].tolist()) == "No<|im_end|>\n"
    assert row.labels == [False]


def test_a_file_that_is_sorted_by_label_validates_on_both(load):
    dataset = load(*(ROW | {"prompt": f"Hi {n}", "label": n < 30} for n in range(40)), val_fraction=0.2, pack=True)
    assert sorted(labels_of(dataset.validation)) == [False] * 2 + [True] * 6
    assert (dataset.statistics["desirable"], dataset.statistics["undesirable"]) == (24, 8)
    for (*_, each), label in zip(documents_in(dataset.train), labels_of(dataset.train), strict=True):
        assert label == (int(dataset.tokenizer.decode(each.input_ids.tolist()).split()[1]) < 30)
    rare = load(*(ROW | {"prompt": f"Hi {n}", "label": n < 36} for n in range(40)), val_fraction=0.2)
    assert rare.statistics["undesirable"] == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("objective=dpo", "Dpo cannot train on single replies with labels: .* pairs .* or use objective=kto"),
        ("objective=reward_model", "RewardModel cannot train on single replies with labels"),
        ("data=chat", "Kto cannot train on Chat data: give it data=preference"),
        ("train.batch_size=1", "set train.batch_size to 2 or more"),
        ("sync=diloco sync.replicas=2 hw.devices=2 parallel=ddp", "use sync=none"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, hub, overrides, message):
    with pytest.raises(UserError, match=message):
        Run(compose(kto(hub, write_lines(tmp_path / "rows.jsonl", labelled(20)), *overrides.split()))).check()


@pytest.mark.full
def test_a_loss_of_ones_own_keeps_the_balance(lmexp, hub):
    (lmexp.folder / "mine").mkdir()
    (lmexp.folder / "mine" / "own.py").write_text(
        "from lmexp.objectives import Kto\n\n\nclass Rare(Kto):\n"
        "    def reply_loss(self, gain, desirable):\n        return 0 * gain + ~desirable\n"
    )
    experiment = kto(hub, write_lines(lmexp.folder / "rows.jsonl", labelled(8)))  # two are undesirable
    own = ["--config-dir", "mine", "objective._target_=own.Rare"]
    lmexp(*experiment, *own, "data.pack=false", "train.batch_size=8", "train.steps=1", "run.dir=run")
    assert read_metrics(lmexp.folder / "run", "train/loss") == [0.5]


def test_an_adapter_needs_no_second_model(tmp_path, hub):
    experiment = kto(hub, write_lines(tmp_path / "rows.jsonl", labelled(4)))
    assert Run(compose(experiment)).teacher and not Run(compose([*experiment, "adapter=lora"])).teacher


@pytest.mark.full
def test_by_default_a_rare_label_weighs_as_much_as_the_other(lmexp, hub):
    path = write_lines(lmexp.folder / "rows.jsonl", labelled(8))  # six are desirable
    held = write_lines(lmexp.folder / "held.jsonl", [ROW, ROW | {"prompt": "Ho", "label": False}])
    experiment = kto(hub, path, f"data.val_path={held}")
    balanced = [f"objective.desirable_weight={8 / 12}", "objective.undesirable_weight=2"]
    weights = {"default": [], "balanced": balanced, "equal": ["objective.desirable_weight=1"]}
    for name, own in weights.items():
        lmexp(*experiment, *own, "data.pack=false", "train.batch_size=8", "train.steps=1", f"run.dir={name}")
    default, balanced, equal = (read_metrics(lmexp.folder / name) for name in weights)
    assert default[-1]["train/grad_norm"] == balanced[-1]["train/grad_norm"] != equal[-1]["train/grad_norm"]
    assert default[0]["val/preference_loss"] == 0.5  # validation has one of each, so the training weights would not do
    again = lmexp("eval", "default", "--json").json["val/preference_loss"]
    assert again == pytest.approx(default[-1]["val/preference_loss"], rel=1e-4)
