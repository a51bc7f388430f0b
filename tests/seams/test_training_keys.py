"""Groups, freezing, the average of the weights and skipped spikes, beyond what `test_everything.py` has."""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lmexp as api
from lmexp.config import compose
from lmexp.contracts import derive_seed
from lmexp.data.order import shuffled
from lmexp.errors import UserError
from lmexp.parallel.gradients.guards import SpikeGuard
from lmexp.run import Run
from lmexp.run.start import find_start
from tests.experiments import SGD, assert_close, assert_identical
from tests.harness import Command, read_checkpoint, read_metrics
from tests.parallel.cases import LAYOUTS


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.freeze=[blocks.0.mlp]", "'blocks.0.mlp', which fits no parameter.*blocks.0.mlp.up.weight"),
        ("train.freeze=[*]", "leaves nothing to train"),
        ("train.param_groups=[{match:block.*,lr_scale:2}]", "train.param_groups has the pattern 'block.*'"),
        ("train.param_groups=[{match:*,lr:2}]", r"train.param_groups\[0\].lr is not a setting"),
        ("train.param_groups=[{lr_scale:2}]", r"train.param_groups\[0\] needs a value for match"),
        ("train.param_groups=[{match:*,lr_scale:-1}]", r"train.param_groups\[0\].lr_scale=-1 is not valid"),
        ("train.batch_ramp=[{until:4,batch_size:2},{until:4,batch_size:4}]", "each must be later"),
        ("train.batch_ramp=[{until:4,batch_size:3}] parallel=ddp", "batch_size of 3, which does not divide among 2"),
        ("train.ema_decay=1", "train.ema_decay=1 is not valid"),
        ("train.skip_steps=[0]", "train.skip_steps=0 is not valid"),
        ("monitor.mine._target_=lmexp.objectives.CrossEntropy", "must be a subclass of lmexp.monitors.Monitor"),
    ],
)
def test_a_mistake_is_refused_before_launch(small, override, message):
    with pytest.raises(UserError, match=message):
        Run(compose([*small, *override.split()])).check()


def test_a_group_that_an_earlier_one_hides_is_pointed_out(small):
    (note,) = Run(compose([*small, "train.param_groups=[{match:blocks.*},{match:blocks.0.*,lr_scale:2}]"])).notes()
    assert "nothing to train under 'blocks.0.*'" in note


@pytest.mark.full
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_lr_scale_multiplies_the_first_update(tmp_path, small, optimizer):
    groups = "train.param_groups=[{match:blocks.1.*,lr_scale:0.25},{match:head.*,lr_scale:0}]"
    common = [*small, f"optimizer={optimizer}", "train.steps=1", "schedule=constant"]
    plain, scaled = (api.train(*common, *own, f"run.dir={tmp_path / str(len(own))}") for own in ([], [groups]))
    initial, ours = find_start(Run(plain.config), None).initial_weight, read_checkpoint(scaled)
    for name, theirs in read_checkpoint(plain).items():
        scale = 0.25 if name.startswith("blocks.1.") else 0 if name.startswith("head.") else 1
        torch.testing.assert_close(ours[name] - initial(name), scale * (theirs - initial(name)), rtol=0, atol=2e-7)


@pytest.mark.full
def test_plan_shows_the_groups_and_charges_nothing_for_what_is_frozen(lmexp, small):
    common = ["plan", *small, "optimizer=adamw", "parallel=ddp", "train.ema_decay=0.9"]
    keys = ["train.freeze=[embedding.*,head.output.*]", "train.param_groups=[{match:*.mlp.*,lr_scale:0.5}]"]
    text, whole, part = (
        lmexp(*common, *keys).output,
        lmexp(*common, "--json").json,
        lmexp(*common, *keys, "--json").json,
    )
    frozen = 2 * 257 * 32
    assert (
        f"group {3 * 3 * 32 * 48:,} in *.mlp.*, lr_scale 0.5" in text
        and f"frozen {frozen:,} (8,224 in embedding.*" in text
    )
    for key, size in (("gradients", 4), ("optimizer", 8), ("ema", 4)):
        assert whole["memory"][key] - part["memory"][key] == size * frozen
    assert whole["bytes_sent_per_step"] - part["bytes_sent_per_step"] == 4 * frozen


@pytest.fixture(scope="module")
def averaged(tmp_path_factory, small):
    lmexp = Command(tmp_path_factory.mktemp("averaged"))
    keys = ["train.ema_decay=0.8", "train.freeze=[blocks.0.*]", "checkpoint.every=1", "checkpoint.keep=9"]
    lmexp(*small, *keys, "train.steps=4", "run.dir=run")
    return lmexp.folder / "run"


@pytest.mark.full
def test_the_commands_take_the_average(lmexp, small, averaged):
    last, average = read_metrics(averaged)[-1], read_checkpoint(averaged, "ema/")
    assert abs(last["ema/val/loss"] - last["val/loss"]) > 0.01
    assert lmexp("eval", averaged, "--weights", "ema", "--json").json["val/loss"] == pytest.approx(last["ema/val/loss"])
    assert api.load(averaged, weights="ema")[0].head.output.weight.equal(average["head.output.weight"])
    lmexp("export", averaged, "out", "--weights", "ema")
    assert load_file(lmexp.folder / "out" / "model.safetensors")["lm_head.weight"].equal(average["head.output.weight"])
    texts = [
        lmexp("generate", *model, "--max-tokens=30").stdout
        for model in ([averaged, "--weights=ema"], ["out"], [averaged])
    ]
    assert texts[0] == texts[1] != texts[2]
    assert "Only a run has" in lmexp("eval", "out", "--weights=ema", status=2).stderr
    lmexp(
        *small,
        f"init_from={averaged}",
        "init_weights=ema",
        "optimizer=sgd",
        "optimizer.lr=0",
        "train.steps=1",
        "run.dir=next",
    )
    assert read_metrics(lmexp.folder / "next", "val/loss") == pytest.approx([last["ema/val/loss"]] * 2)
    assert "needs train.ema_decay" in lmexp("eval", "next", "--weights=ema", status=2).stderr


@pytest.mark.full
def test_export_takes_the_mean_of_checkpoints(lmexp, averaged):
    for wanted, steps in (("3", [2, 3, 4]), ("3,1", [1, 3])):
        assert lmexp("export", averaged, wanted, "--average", wanted, "--json").json["steps"] == steps
        heads = torch.stack([api.load(averaged, step=step)[0].head.output.weight for step in steps])
        torch.testing.assert_close(
            load_file(lmexp.folder / wanted / "model.safetensors")["lm_head.weight"], heads.mean(0)
        )
    for wanted, message in (("5", "at steps [1, 2, 3, 4]"), ("2,7", "step 7"), ("last", "not understood")):
        assert message in lmexp("export", averaged, "out", "--average", wanted, status=2).output


@pytest.mark.full
def test_replicas_save_the_mean_of_their_averages_and_resume_bit_for_bit(lmexp, small):
    experiment = [*small, "sync=diloco", "sync.diloco.every=3", "train.ema_decay=0.5", "train.steps=4"]
    experiment += [
        "train.skip_spikes=6",
        "objective.z_loss=0.01",
        "monitor=[weights,samples]",
        "monitor.samples.max_tokens=2",
    ]
    lmexp(*experiment, "run.dir=whole")
    lmexp(*experiment, "run.dir=parts", "train.stop_at=2")
    lmexp("resume", "parts")
    whole = lmexp.folder / "whole"
    assert_identical(lmexp.folder / "parts", whole)
    mean, first, second = (read_checkpoint(whole, f"{prefix}ema/") for prefix in ("", "replica_0/", "replica_1/"))
    assert not first["head.output.weight"].equal(second["head.output.weight"])
    torch.testing.assert_close(mean, {name: (first[name] + second[name]) / 2 for name in first})
    last = read_metrics(whole)[-1]
    assert api.evaluate(whole, weights="ema")["val/loss"] == pytest.approx(last["ema/val/loss"])
    assert last["train/loss"] == pytest.approx(last["train/cross_entropy"] + last["train/z_loss"])


@pytest.mark.full
def test_the_average_takes_in_the_outer_step_and_a_fork_may_freeze_other_weights(lmexp, small):
    experiment = [*small, *SGD, "sync=diloco", "sync.diloco.every=2", "train.ema_decay=0", "eval.loss.every=1"]
    lmexp(*experiment, "train.freeze=[embedding.*]", "train.steps=4", "train.stop_at=3", "run.dir=run")
    lmexp("fork", "run", "train.freeze=[head.*]", "run.dir=fork")
    fork = lmexp.folder / "fork"
    assert read_metrics(fork, "ema/val/loss") == pytest.approx(read_metrics(fork, "val/loss"), rel=1e-6)
    first, second = (read_checkpoint(fork, f"replica_{index}/model/head.") for index in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.full
def test_a_wrapped_models_activations_leave_out_the_padding_of_its_documents(lmexp, small):
    (folder,) = Path(__file__).parents[1].glob("stored/v1/hub/*tiny-opt/snapshots/*")
    experiment = [each for each in small if not each.startswith("model.")]
    experiment += ["model=hf", f"model.name={folder}", "tokenizer=bytes", "monitor=activations", "train.steps=1"]
    found = []
    for size in (1, 8):
        lmexp(*experiment, f"train.micro_batch_size={size}", f"run.dir={size}_rows")
        _, record = read_metrics(lmexp.folder / f"{size}_rows")
        found.append({key: value for key, value in record.items() if key.startswith("activation_rms/")})
    assert found[0] == pytest.approx(found[1], rel=1e-5) and found[0]


def skipped(losses, norms):
    guard = SpikeGuard(6, ())
    return [step for step, pair in enumerate(zip(losses, norms, strict=True), 1) if guard.reason_to_skip(step, *pair)]


def test_spikes_are_told_from_noise_and_from_a_lasting_rise():
    draw = random.Random(0)
    losses, norms = ([draw.gauss(mean, 0.05) for _ in range(400)] for mean in (3, 1))
    assert skipped(losses, norms) == skipped([2.0] * 99 + [2.001], [1.0] * 100) == []
    losses[99], losses[101], norms[199], losses[249] = 1e6, 4, 2, 0.1
    assert skipped(losses, norms) == [100, 102, 200]
    raised = skipped([*losses[:50], *(each + 2 for each in losses[300:])], norms[:150])
    assert raised == [51, 52, 53]


def test_a_fork_says_from_which_step_it_can_skip_spikes(lmexp, small):
    lmexp(*small, "train.steps=20", "train.stop_at=2", "run.dir=plain")
    first = lmexp("fork", "plain", "train.skip_spikes=6", "train.stop_at=5", "run.dir=first")
    second = lmexp("fork", "first", "train.stop_at=10", "run.dir=second")
    assert all("can skip nothing before step 11" in each.stderr for each in (first, second))
    assert "skip nothing" not in lmexp("fork", "second", "train.stop_at=11", "run.dir=third").stderr


SPIKING = """
from torch.nn.functional import cross_entropy

class Spiking:
    def token_losses(self, logits, targets):
        return {"loss": cross_entropy(logits, targets, reduction="none") * (1 + 999 * (targets == ord("!")))}
"""


@pytest.mark.full
def test_all_ranks_skip_a_spike_that_one_has_seen_even_just_after_a_resume(lmexp, small):

    rows = [[random.Random(row).randrange(97, 123) for _ in range(17)] for row in range(96)]
    rows[shuffled(10 * 8 + 1, 96, derive_seed(0, "order", 0))][5] = ord("!")  # in step 11
    (lmexp.folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    (lmexp.folder / "held.jsonl").write_text(json.dumps({"input_ids": list(range(97, 114))}))
    (lmexp.folder / "spiking.py").write_text(SPIKING)
    experiment = [each for each in small if not each.startswith("data")]
    experiment += ["data=tokens", "data.path=rows.jsonl", "data.val_path=held.jsonl", "data.seq_len=16", *SGD]
    experiment += ["--config-dir=.", "objective._target_=spiking.Spiking", "train.steps=12", "train.log_every=5"]
    lmexp(*experiment, "train.skip_steps=[11]", "run.dir=named")
    lmexp(*experiment, "train.skip_spikes=6", "parallel=pipeline", "train.stop_at=10", "run.dir=found")
    assert "step 11 is skipped, since its loss" in lmexp("resume", "found", *LAYOUTS["zero2"].split()).stderr
    assert_close(lmexp.folder / "found", lmexp.folder / "named", 1e-5)
    records = read_metrics(lmexp.folder / "found")
    assert [(each["step"], each["train/skipped_steps"]) for each in records] == [(5, 0), (10, 0), (11, 1), (12, 1)]
