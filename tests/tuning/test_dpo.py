import json
import math
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

from lmexp.config import compose
from lmexp.contracts import IGNORED
from lmexp.data import Bytes, Preference, load_tokenizer
from lmexp.errors import UserError
from lmexp.objectives import Dpo
from lmexp.run import Run
from tests.harness import read_metrics
from tests.tuning.support import (
    as_messages,
    assert_same_update,
    one_step_options,
    pairs,
    reply_log_probability,
    reworded,
    stock,
    write_lines,
)

ASKED = [{"role": "user", "content": "Hi"}]
GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("Hello", "Go"))
CHAT = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def implicit(pair):
    return {side: pair["prompt"] + pair[side] for side in ("chosen", "rejected")}


class Hinge(Dpo):
    def pair_loss(self, chosen, rejected):
        lead = (chosen.log_p - chosen.reference) - (rejected.log_p - rejected.reference)
        return (1 - self.beta * lead).relu()


def dpo(hub, path, *overrides):
    return [*hub, "objective=dpo", "data=preference", f"data.path={path}", "data.val_fraction=0", *overrides]


@pytest.mark.full
@pytest.mark.parametrize(
    ("variant", "loss_type", "form"),
    [
        ("dpo", "sigmoid", dict),
        ("dpo", "sigmoid", as_messages),
        ("normalised", "sigmoid_norm", implicit),
        ("ipo", "ipo", dict),
        ("dpo objective._target_=tests.tuning.test_dpo.Hinge", "hinge", dict),
    ],
)
def test_a_step_is_trls(lmexp, hub, base, variant, loss_type, form):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    records = list(map(form, pairs(6)))
    path = write_lines(lmexp.folder / "pairs.jsonl", records)
    rows = len(Run(compose(dpo(hub, path, "data.seq_len=160"))).dataset.train)
    assert rows < len(records) or form is as_messages
    lmexp(
        *dpo(hub, path, "data.seq_len=160", *f"objective.variant={variant}".split(), f"train.batch_size={rows}"),
        "train.steps=2",
        "run.dir=run",
    )
    lmexp("export", "run", "out")
    options = one_step_options(lmexp.folder, loss_type=[loss_type], per_device_train_batch_size=6, max_steps=2)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.eos_token
    trainer = DPOTrainer(
        stock(base),
        stock(base),
        args=DPOConfig(**options),
        train_dataset=Dataset.from_list(records),
        processing_class=tokenizer,
    )
    trainer.train()
    assert_same_update(stock(lmexp.folder / "out"), trainer.model, stock(base))
    ours, theirs = read_metrics(lmexp.folder / "run")[1], trainer.state.log_history[1]
    for key in ("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies", "logps/chosen"):
        assert ours[key] == pytest.approx(theirs[key], rel=1e-4, abs=1e-5), key
    assert read_metrics(lmexp.folder / "run", "train/loss")[0] == pytest.approx(
        {"ipo": 25, "hinge": 1}.get(loss_type, math.log(2)), rel=1e-5
    )


@pytest.mark.full
def test_a_step_of_orpo_is_that_of_trls_odds_ratio(lmexp, hub, base):
    from trl.experimental.orpo import ORPOTrainer

    records, model, tokenizer = pairs(4), stock(base), load_tokenizer(str(base))
    options = ["objective.variant=orpo", "objective.beta=2", "data.pack=false", "train.batch_size=4", "train.steps=1"]
    lmexp(*dpo(hub, write_lines(lmexp.folder / "pairs.jsonl", records), *options), "run.dir=run")
    lmexp("export", "run", "out")
    chosen, rejected = (
        torch.stack([reply_log_probability(model, tokenizer, each["prompt"], each[side]).mean() for each in records])
        for side in ("chosen", "rejected")
    )
    trainer = SimpleNamespace(beta=2, accelerator=SimpleNamespace(device="cpu"))
    (-chosen - ORPOTrainer.odds_ratio_loss(trainer, chosen, rejected)[0]).mean().backward()
    torch.optim.SGD(model.parameters(), 0.05).step()
    assert_same_update(stock(lmexp.folder / "out"), model, stock(base))


@pytest.mark.full
def test_simpo_and_its_validation_follow_the_formula(lmexp, hub, base):
    records, model, tokenizer = pairs(4), stock(base), load_tokenizer(str(base))
    path = write_lines(lmexp.folder / "pairs.jsonl", records)
    held = write_lines(lmexp.folder / "held.jsonl", others := reworded(records))
    options = ["objective.variant=simpo", "data.pack=false", "data.seq_len=null", f"data.val_path={held}"]
    lmexp(*dpo(hub, path, *options), "train.batch_size=4", "train.steps=1", "run.dir=run")
    lmexp("export", "run", "out")

    def leads(records):
        sides = [
            [
                reply_log_probability(model, tokenizer, each["prompt"], each[side]).mean()
                for side in ("chosen", "rejected")
            ]
            for each in records
        ]
        return torch.stack([chosen - rejected for chosen, rejected in sides])

    (-functional.logsigmoid(2 * leads(records) - 0.5)).mean().backward()
    torch.optim.SGD(model.parameters(), 0.05).step()
    assert_same_update(stock(lmexp.folder / "out"), model, stock(base))
    record = read_metrics(lmexp.folder / "run")[-1]
    assert record["val/preference_loss"] == pytest.approx(
        -functional.logsigmoid(2 * leads(others) - 0.5).mean().item(), rel=1e-4
    )
    assert record["val/preference_accuracy"] == (leads(others) > 0).float().mean().item()


@pytest.mark.full
@pytest.mark.parametrize("start", ["hub", "adapter of a run"])
def test_forks_and_evals_keep_the_reference_on_new_pairs(lmexp, hub, text, start):
    paths = [write_lines(lmexp.folder / f"{seed}.jsonl", pairs(4, seed)) for seed in range(3)]
    options = ["data.pack=false", "data.seq_len=64", "train.batch_size=4", "model.dropout=0.5"]
    if start != "hub":
        lmexp(*hub, *text, "train.steps=1", "run.dir=tuned")
        options += ["init_from=tuned", "adapter=lora", "parallel=fsdp"]
    lmexp(*dpo(hub, paths[0], *options), "train.steps=2", "run.dir=run")
    lmexp("fork", "run", "train.steps=3", "run.dir=same")
    same = read_metrics(lmexp.folder / "same", "train/loss")
    assert same[2] < same[1] < same[0] == pytest.approx(math.log(2), abs=1e-5)

    reference = hub[1].removeprefix("model.name=") if start == "hub" else lmexp.folder / "reference"
    if start != "hub":
        lmexp("export", "tuned", reference)
    lmexp("export", "same", "policy")
    for gone in ("tuned", "run"):
        shutil.rmtree(lmexp.folder / gone, ignore_errors=True)
    lmexp("fork", "same", "train.steps=4", f"data.path={paths[1]}", "run.dir=new")
    scores = lmexp("eval", "same", f"data.val_path={paths[2]}", "--json").json

    def leads(seed):
        models, tokenizer = (stock(lmexp.folder / "policy"), stock(reference)), load_tokenizer(str(reference))

        def gain(prompt, reply):
            ids = torch.tensor([*(prompt + reply).encode(), tokenizer.separator_id])
            ours, theirs = (each(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None]) for each in models)
            return (ours - theirs)[len(prompt) - 1 :].sum().item()

        return torch.tensor([gain(p["prompt"], p["chosen"]) - gain(p["prompt"], p["rejected"]) for p in pairs(4, seed)])

    def loss(seed):
        return pytest.approx(-torch.nn.functional.logsigmoid(0.1 * leads(seed)).mean().item(), abs=1e-5)

    assert read_metrics(lmexp.folder / "new", "train/loss")[3] == loss(1) != math.log(2)
    assert scores["val/preference_loss"] == loss(2)
    assert scores["val/preference_accuracy"] == (leads(2) > 0).float().mean().item()


def sides_of(tmp_path, base, *records, **options):
    """Each document as its context, and the text that is scored."""
    source = Preference(path=str(write_lines(tmp_path / "pairs.jsonl", records)), val_fraction=0, pack=False, **options)
    dataset = source.load(load_tokenizer(str(base)))
    row, found = dataset.train[0], []
    for places in np.split(np.arange(row.tokens), np.flatnonzero(row.positions[: row.tokens] == 0)[1:]):
        targets = row.targets[places][row.targets[places] != IGNORED]
        found.append(
            (dataset.tokenizer.decode(row.input_ids[places][: -len(targets)]), dataset.tokenizer.decode(targets))
        )
    return found, dataset


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
        {"chosen": ASKED + GOOD, "rejected": ASKED + BAD},
        {
            "prompt": "Hi",
            "chosen": ASKED + GOOD,
            "rejected": ASKED + BAD,
            "messages": ASKED + GOOD,
            "score_chosen": 8.0,
        },
        {"prompt": ASKED, "chosen": "Hello", "rejected": "Go"},
        {"Instruction": "Hi", "input": "", "output": "Other", "CHOSEN": "Hello", "Rejected": "Go"},
        {"system": "", "question": "Hi", "chosen": "Hello", "rejected": "Go"},
        {
            "conversations": [{"from": "human", "value": "Hi"}],
            "chosen": {"from": "gpt", "value": "Hello"},
            "rejected": {"from": "gpt", "value": "Go"},
        },
        {"input": {"messages": ASKED}, "preferred_output": GOOD, "non_preferred_output": BAD},
        {"prompt": ASKED, "chosen": ASKED + GOOD, "rejected": ASKED + BAD},
        {"prompt": None, "chosen": ASKED + GOOD, "rejected": ASKED + BAD},
    ],
)
def test_every_form_of_a_chat_pair_gives_the_same_row(tmp_path, base, record):
    assert sides_of(tmp_path, base, record)[0] == [(CHAT, "Hello<|im_end|>\n"), (CHAT, "Go<|im_end|>\n")]


def test_strings_stay_as_they_are_unless_the_template_is_asked_for(tmp_path, base):
    end, record = Bytes().decode([Bytes().separator_id]), {"prompt": "Sky is", "chosen": " blue", "rejected": " green"}
    for form in (record, implicit(record), record | {"chosen": f" blue{end}"}):
        assert sides_of(tmp_path, base, form)[0] == [("Sky is", f" blue{end}"), ("Sky is", f" green{end}")]
    assert sides_of(tmp_path, base, record | {"prompt": "Hi"}, chat=True)[0][0][0] == CHAT


def test_an_earlier_reply_that_both_sides_share_is_not_scored(tmp_path, base):
    earlier = ASKED + BAD + ASKED
    [(context, scored), _], _ = sides_of(tmp_path, base, {"chosen": earlier + GOOD, "rejected": earlier + BAD})
    assert context.count("assistant") == 2 and scored == "Hello<|im_end|>\n"


def test_equal_and_overlong_pairs_are_dropped_and_counted(tmp_path, base):
    record = {"prompt": "a", "chosen": "b", "rejected": "c"}
    _, dataset = sides_of(
        tmp_path, base, record, record | {"rejected": "b"}, *[record | {"prompt": "a" * 6}] * 2, seq_len=15
    )
    assert len(dataset.train) == 1
    assert [dataset.statistics[key] for key in ("pairs", "dropped_equal", "dropped_too_long")] == [4, 1, 2]
    assert sum("Pairs dropped" in warning for warning in dataset.warnings) == 2


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, "there is no column 'rejected'.*needs chosen and rejected"),
        ({"prompt": "a", "chosen": None, "rejected": "b"}, "chosen is empty"),
        ({"prompt": " ", "chosen": "Tea", "rejected": "Toast"}, "the prompt is empty"),
        ({"prompt": None, "chosen": "Tea", "rejected": "Toast"}, "the prompt is empty"),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "weight": 0.5}, "the field 'weight' must be 0 or 1"),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "tools": [{"name": "d"}]}, "the first pair is plain strings"),
        ({"chosen": "a", "rejected": "b"}, "chosen and rejected begin differently, so the row needs a prompt"),
        ({"prompt": ASKED, "chosen": GOOD, "rejected": BAD}, "the first pair is plain strings.*data.chat=true"),
    ],
)
def test_a_bad_pair_is_named_by_its_line(tmp_path, base, record, message):
    with pytest.raises(UserError, match=f"pairs.jsonl:2: {message}"):
        sides_of(tmp_path, base, pairs(1)[0], record)


def test_sides_with_different_questions_are_refused(tmp_path, base):
    with pytest.raises(UserError, match="1: chosen and rejected must have the same prompt"):
        sides_of(tmp_path, base, {"chosen": ASKED + GOOD, "rejected": [{"role": "user", "content": "Ho"}, *BAD]})


def test_the_real_file_is_read_as_chats(real_data, base):
    path = real_data / "preference" / "instruction_preferences.json"
    records, dataset = (
        json.loads(path.read_bytes()),
        Preference(path=str(path), seq_len=None).load(load_tokenizer(str(base))),
    )
    assert dataset.statistics["pairs"] == len(records)
    assert dataset.statistics["dropped_equal"] == sum(each["chosen"] == each["rejected"] for each in records)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("objective=dpo data=text data.column=prompt", "Dpo cannot train on Text data: give it data=preference"),
        ("data=preference", "CrossEntropy cannot train on Preference data.*use objective=dpo"),
        ("objective=grpo data=preference", "give it data=prompts, or use objective=dpo"),
        ("objective=dpo data=prompts", "give it data=preference with pairs .*, or use objective=grpo"),
    ],
)
def test_an_objective_refuses_another_kind_of_data(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        Run(compose([*overrides.split(), f"data.path={write_lines(tmp_path / 'pairs.jsonl', pairs(99))}"])).check()


@pytest.mark.full
def test_compare_ranks_preference_runs_as_their_sweep_did(lmexp, hub):
    path = write_lines(lmexp.folder / "pairs.jsonl", list(map(as_messages, pairs(4))))
    held = write_lines(lmexp.folder / "held.jsonl", list(map(as_messages, reworded(pairs(4)))))
    options = [f"data.val_path={held}", "data.seq_len=160", "train.batch_size=4", "train.steps=2", "run.dir=sweep"]
    settings = [each for each in dpo(hub, path, *options) if not each.startswith("optimizer.lr")]
    lmexp("-m", *settings, "optimizer.lr=0.0001,0.05", "run.metric=val/preference_loss")
    report = lmexp("compare", "sweep", "--json").json
    assert (report["metric"], report["groups"][0]["settings"]) == ("val/preference_loss", {"optimizer.lr": 0.05})
    assert "val/loss may rise" in lmexp("compare", "sweep", "--metric=val/loss").output


@pytest.mark.full
@pytest.mark.parametrize("form", [dict, as_messages])
def test_the_next_command_chats_if_the_pairs_did(lmexp, hub, form):
    path = write_lines(lmexp.folder / "pairs.jsonl", list(map(form, pairs(4))))
    output = lmexp(*dpo(hub, path, "data.seq_len=160", "train.batch_size=1", "train.steps=1")).output
    assert ('--prompt "..." --chat' in output) == (form is as_messages)


@pytest.mark.full
def test_rounding_is_no_gain_in_another_precision(lmexp, hub):
    path = write_lines(lmexp.folder / "pairs.jsonl", pairs(16))
    still = ["data.val_fraction=0.5", "precision=bf16_mixed", "optimizer.lr=1e-30", "train.steps=1"]
    lmexp(*dpo(hub, path), *still, "run.dir=run")
    lmexp("fork", "run", "precision=fp32", "train.steps=2", "run.dir=fork")
    for scores in (lmexp("eval", "run", "--json").json, read_metrics(lmexp.folder / "fork")[-1]):
        assert abs(scores["val/margin"]) < 1e-6


@pytest.mark.full
def test_another_precision_is_refused_without_the_starting_weights(lmexp, hub, base):
    path, start = write_lines(lmexp.folder / "pairs.jsonl", pairs(8)), shutil.copytree(base, lmexp.folder / "start")
    own = [f"model.name={start}", "data.val_fraction=0.5", "precision=bf16_mixed", "train.steps=1"]
    lmexp(*dpo(hub, path), *own, "run.dir=run")
    for folder in (start, lmexp.folder / "run" / "kept"):
        shutil.rmtree(folder)
    assert "set precision=bf16_mixed" in lmexp("eval", "run", status=2).stderr
    assert "val/margin" in lmexp("eval", "run", "precision=bf16_mixed").stdout
