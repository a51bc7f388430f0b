"""`train.schedules`, against a plain torch script that changes its settings by hand."""

import json

import pytest
import torch
from torch.nn import functional

import lmexp as api
from lmexp.config import compose
from lmexp.errors import UserError
from lmexp.launch.verification import prepared
from lmexp.run import Run
from lmexp.run.start import find_start
from lmexp.run.training import start_strategy
from lmexp.scaling.variant import Variant
from lmexp.store import RunFolder
from lmexp.verify.shrinking import shrink
from tests.experiments import assert_close, assert_identical, small_experiment
from tests.harness import ROOT, Command, read_checkpoint, read_metrics
from tests.seams.reference import rotate

IDEAS = str(ROOT / "multirun_examples" / "ideas")
OWN = "tests.seams.scheduled"
STEPS = 6
BY_STEP = {
    "model.sliding_window": [2, 2, 4, 6, 8, 10],
    "model.mlp.gain": [1, 2, 3, 3, 3, 3],
    "model.mlp.shift": [0.05, 0.04, 0.03, 0.02, 0.01, 0],
    "objective.z_loss": [0, 0, 0.01, 0.02, 0.03, 0.03],
    "optimizer.momentum": [0.5, 0.6, 0.7, 0.8, 0.7, 0.6],
    "optimizer.weight_decay": [0.25, 0.2, 0.15, 0.1, 0.05, 0],
    "optimizer.lr": [0.04, 0.04, 0.04, 0.1, 0.1, 0.1],  # at 0.3 the run diverges, which amplifies rounding
}


def schedules(*entries):
    """Each is a key, its steps or fractions, and its values."""
    kinds = ["fractions" if any(isinstance(each, float) for each in times) else "steps" for _, times, _ in entries]
    texts = (
        f"{{key:{key},{kind}:{times},values:{values}}}"
        for kind, (key, times, values) in zip(kinds, entries, strict=True)
    )
    return f"train.schedules=[{','.join(texts)}]"


MOVING = [
    *("optimizer=sgd", "schedule=constant", "schedule.warmup_steps=2", "train.clip_norm=null", f"train.steps={STEPS}"),
    *(f"model.mlp._target_={OWN}.Scaled", "eval.loss.every=3", "checkpoint.every=3"),
    "train.param_groups=[{match:*.mlp.*,lr_scale:0.5,weight_decay:0.3}]",
    schedules(
        ("model.sliding_window", [2, 6], [2, 10]),
        ("model.mlp.gain", [0.0, 0.5], [0, 3]),
        ("model.mlp.shift", [1, 6], [0.05, 0]),
        ("objective.z_loss", [2, 5], [0, 0.03]),
        ("optimizer.momentum", [1, 4, 6], [0.5, 0.8, 0.6]),
        ("optimizer.weight_decay", [0.0, 1.0], [0.3, 0]),
        ("optimizer.lr", [3, 4], [0.04, 0.1]),
    ),
]


def plain_logits(weights, ids, positions, step):
    window, gain, shift = (BY_STEP[f"model.{key}"][step - 1] for key in ("sliding_window", "mlp.gain", "mlp.shift"))
    documents, places = (positions == 0).cumsum(1), torch.arange(ids.size(1))
    behind = places[:, None] - places
    visible = ((documents[:, :, None] == documents[:, None, :]) & (behind >= 0) & (behind < window))[:, None]

    def norm(name, inputs):
        return functional.rms_norm(inputs, [32], weights[f"{name}.weight"], 1e-5)

    def linear(name, inputs):
        return inputs @ weights[f"{name}.weight"].T

    hidden = weights["embedding.tokens.weight"][ids]
    for block in (f"blocks.{layer}" for layer in range(3)):
        inputs = norm(f"{block}.attention_norm", hidden)
        q, k, v = (linear(f"{block}.attention.{name}", inputs).unflatten(2, (-1, 8)).transpose(1, 2) for name in "qkv")
        scores = rotate(q, positions) @ rotate(k, positions).repeat_interleave(2, 1).mT / 8**0.5
        mixed = scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v.repeat_interleave(2, 1)
        hidden = hidden + linear(f"{block}.attention.out", mixed.transpose(1, 2).flatten(2))
        inputs = norm(f"{block}.mlp_norm", hidden)
        inner = functional.silu(linear(f"{block}.mlp.gate", inputs)) * linear(f"{block}.mlp.up", inputs)
        hidden = hidden + gain / 3 * linear(f"{block}.mlp.down", inner) + shift
    return linear("head.output", norm("head.norm", hidden))


@pytest.fixture(scope="module")
def moving(tmp_path_factory):
    """The overrides, and their run in one process."""
    folder = tmp_path_factory.mktemp("moving")
    (work := folder / "work").mkdir()
    overrides = [*small_experiment(folder), *MOVING]
    Command(work)(*overrides, "parallel=single", f"run.dir={folder / 'run'}")
    return overrides, folder / "run"


@pytest.mark.full
def test_a_run_is_the_script_that_sets_each_value_by_hand(moving):
    overrides, run = moving
    spec, batches = prepared(compose(overrides), STEPS)
    weights = {name: spec.initial_weight(name).clone().requires_grad_() for name in read_checkpoint(run)}
    totals, losses = dict.fromkeys(weights, 0), []
    for step, batch in enumerate(batches, 1):
        z_loss, momentum, decay, rate = (values[step - 1] for values in list(BY_STEP.values())[3:])
        logits, counted = plain_logits(weights, batch.input_ids, batch.positions, step), batch.targets != -100
        loss = functional.cross_entropy(logits.mT, batch.targets)
        losses.append(loss + z_loss * logits.logsumexp(-1)[counted].square().mean())
        for (name, weight), gradient in zip(
            weights.items(), torch.autograd.grad(losses[-1], [*weights.values()]), strict=True
        ):
            scale, own_decay = (0.5, 0.3) if ".mlp." in name else (1, decay * (weight.ndim == 2))
            totals[name] = momentum * totals[name] + gradient + own_decay * weight.data
            weight.data -= rate * scale * min(step / 2, 1) * totals[name]
    assert read_metrics(run, "train/loss") == pytest.approx([each.item() for each in losses], rel=1e-5)
    torch.testing.assert_close(read_checkpoint(run), weights, rtol=1e-4, atol=1e-6)
    for key, values in BY_STEP.items():
        assert read_metrics(run, f"train/{key}") == pytest.approx(values)
    assert read_metrics(run, "train/lr") == pytest.approx([0.02, 0.04, 0.04, 0.1, 0.1, 0.1])


@pytest.mark.full
@pytest.mark.parametrize(
    ("first", "then"),
    [
        ("parallel=pipeline train.activation_checkpointing=true", "parallel=tp"),
        ("parallel=deepspeed parallel.zero_stage=3", "parallel=cp"),
        ("parallel=fsdp train.micro_batch_size=2", "parallel=deepspeed_pipeline"),
    ],
)
def test_layouts_agree_through_a_resume(lmexp, moving, first, then):
    overrides, reference = moving
    lmexp(*overrides, *first.split(), "train.stop_at=2", "run.dir=run")
    lmexp("resume", "run", then)
    assert_close(lmexp.folder / "run", reference, 1e-5)


@pytest.mark.full
def test_a_resume_is_exact_and_a_fork_can_hold_the_values(lmexp, moving):
    overrides, reference = moving
    lmexp(*overrides, "parallel=single", "train.stop_at=3", "run.dir=run")
    lmexp("fork", "run", "train.schedules=[]", "optimizer.momentum=0.2", "train.stop_at=4", "run.dir=held")
    lmexp("resume", "run")
    assert_identical(lmexp.folder / "run", reference)
    config = RunFolder(lmexp.folder / "held").config
    assert (config["model"]["sliding_window"], config["optimizer"]["weight_decay"]) == (4, pytest.approx(0.15))
    assert not [name for name in RunFolder(reference).checkpoint().tensors.stored_names if "group." in name]


@pytest.mark.full
def test_a_checkpoint_opens_as_the_model_that_it_was(lmexp, moving):
    _, run = moving
    checkpoint, ids = RunFolder(run).checkpoint(3), torch.arange(40, 56)[None]
    weights = {name: checkpoint.weights().read(name) for name in read_checkpoint(run)}
    expected = plain_logits(weights, ids, torch.arange(16)[None], 3)
    torch.testing.assert_close(api.load(run, step=3)[0](ids), expected)
    scores = lmexp("eval", run, "--step", 3, "--json").json
    assert scores["val/loss"] == pytest.approx(read_metrics(run, "val/loss")[0], rel=1e-6)
    tuning = Run(
        compose([*small_experiment(lmexp.folder), f"init_from={checkpoint.path}", f"model.mlp._target_={OWN}.Scaled"])
    )
    find_start(tuning, None)
    student = Run(
        compose([*small_experiment(lmexp.folder), "objective=distill", f"objective.teacher={checkpoint.path}"])
    )
    for model in (tuning.model, student.teacher.model):
        assert (model.config.windows, model.blocks["0"].mlp.shift.item()) == ([4] * 3, pytest.approx(0.03))


@pytest.mark.full
def test_the_growing_window_counts_its_flops_and_exports_its_window(lmexp, small):
    common = [*small, "experiment=growing_window", "train.steps=5"]
    lmexp("--config-dir", IDEAS, *common, "checkpoint.every=2", "checkpoint.keep=3", "run.dir=run")
    run, windows = lmexp.folder / "run", [10, 12, 14, 16, 16]
    assert read_metrics(run, "train/model.sliding_window") == windows
    fixed = [Run(compose([*small, f"model.sliding_window={each}"])).flops_per_token for each in windows]
    assert RunFolder(run).flops(5) == pytest.approx(sum(fixed)) and fixed[0] < fixed[-1]
    lmexp("export", "run", "out", "--step", 2)
    assert json.loads((lmexp.folder / "out" / "config.json").read_text())["sliding_window"] == 12
    shrunk = Run(shrink(compose(common, [IDEAS]), None)[0])
    assert [shrunk.schedules.at(step)["model.sliding_window"] for step in (1, 2, 3, 4)] == [4, 4, 6, 8]


def test_a_ladder_forks_only_lengths_that_begin_alike(small):
    def variant(*entries):
        return Variant("idea", [], Run(compose([*small, schedules(*entries)])))

    assert variant(("optimizer.momentum", [0, 9], [0.8, 0.9])).lengths(1e5)[-1].forks_at
    assert not variant(("optimizer.momentum", [0.0, 0.5], [0.8, 0.9])).lengths(1e5)[-1].forks_at
    with pytest.raises(UserError, match=r"A ladder tunes optimizer.adamw.lr"):
        variant(("optimizer.adamw.lr", [0, 9], [0.1, 0.2]))


def started(*overrides):
    run = Run(compose([*overrides, "parallel=single"]))
    run.check()
    return run, start_strategy(run, find_start(run, None))


def settings_of(strategy):
    groups = strategy.optimizer.param_groups
    return [
        {key: each.get(key) for key in ("momentum", "weight_decay", "betas")}
        | {"lr": each.get("initial_lr", each["lr"])}
        for each in groups
        if each["params"]
    ]


def test_muon_has_at_each_step_the_groups_that_it_would_be_built_with(small):
    common = [*small, "model.base_width=16", "train.param_groups=[{match:blocks.0.*,lr_scale:0.5,weight_decay:0.4}]"]
    ends = {
        "momentum": [0.5, 1 - 2**-3],
        "weight_decay": [0.25, 0],
        "adamw.lr": [0.5, 0.25],
        "adamw.betas.1": [0.5, 0.75],
    }
    run, strategy = started(*common, schedules(*((f"optimizer.{key}", [0, 4], each) for key, each in ends.items())))
    run.schedules.move_to(2)
    _, fixed = started(*common, *(f"optimizer.{key}={sum(each) / 2}" for key, each in ends.items()))
    assert settings_of(strategy) == [
        {key: pytest.approx(value) for key, value in each.items()} for each in settings_of(fixed)
    ]


@pytest.mark.full
def test_an_optimizer_of_ones_own_follows_under_fsdp(lmexp, small):
    common = [*small, "train.steps=3", "optimizer=sgd", schedules(("optimizer.momentum", [1, 3], [0.9, 0.1]))]
    own = [f"optimizer._target_={OWN}.Heavy", "~optimizer.nesterov", "~optimizer.weight_decay"]
    lmexp(*common, "parallel=single", "run.dir=sgd")
    lmexp(*common, *own, "parallel=fsdp", "run.dir=own")
    assert_close(lmexp.folder / "own", lmexp.folder / "sgd", 1e-5)


def test_a_built_in_key_that_is_kept_under_another_name_follows(small):
    moving = schedules(("model.mlp.balance_weight", [0, 4], [0, 0.12]), ("model.dropout", [0, 4], [0.2, 0]))
    run, strategy = started(*small, "model/mlp=moe", moving)
    run.schedules.move_to(1)
    block = strategy.model.blocks["2"]
    assert (block.mlp.router.loss_weight, block.dropout.p) == pytest.approx((0.03 / 3, 0.15))


@pytest.mark.full
@pytest.mark.parametrize(
    "keys",
    [
        [f"model.attention._target_={OWN}.ByMask", *MOVING],
        [
            *("train.activation_checkpointing=true", f"objective._target_={OWN}.OwnZLoss"),
            schedules(("model.dropout", [1, 5], [0.2, 0.1]), ("objective.z_loss", [1, 5], [0.2, 0.1])),
        ],
    ],
)
def test_no_step_compiles_again(small, monkeypatch, keys):
    monkeypatch.setattr("lmexp.hardware.Cpu.compile_backend", "aot_eager")
    _, (batch,) = prepared(compose(small), 1)  # another count of targets would compile the loss again
    losses = {}
    for compiles in ("false", "true"):
        run, strategy = started(*small, *keys, f"train.compile={compiles}")
        for step in range(1, 5):
            run.schedules.move_to(step)
            with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
                losses.setdefault(compiles, []).append(strategy.train_step(batch, step, 1.0).loss_sum)
    assert losses["true"] == pytest.approx(losses["false"], rel=1e-5)


@pytest.mark.parametrize(
    ("key", "values", "message"),
    [
        ("model.mlp.std", [0.1, 0.2], "no method reads it"),
        ("model.mlp.lost", [1, 2], "no method reads it"),
        ("model.init_std", [0.1, 0.2], "no method reads it"),
        ("model.base_width", [16, 32], "no method reads it"),
        ("model.context_length", [16, 32], "makes context_length from it"),
        ("model.mlp.temperature", [1, 2], "makes blocks.0.mlp.sharpness from it"),
        ("model.mlp.base", [1, 2], "makes blocks.0.mlp.powers from it"),
        ("model.mlp.slope", [0.1, 0.2], "makes blocks.0.mlp.activation from it"),
        ("model.mlp_width", [32, 64], "the constructor makes"),
        ("model.sliding_window", [1.5, 4], "model.sliding_window=1.5 is not valid"),
        ("model.block.gain", [1, 2], "no such key"),
        ("optimizer.momentun", [0.1, 0.2], "Did you mean optimizer.momentum"),
        ("optimizer.momentum", [0.5, 1], "optimizer.momentum=1.0 is not valid"),
        ("optimizer.momentum", [0.5], "one for each value"),
        ("optimizer.nesterov", [0, 1], "not a number"),
        ("train.clip_norm", [1, 2], "name a key of the optimizer"),
    ],
)
def test_what_cannot_move_is_refused_before_launch(small, key, values, message):
    with pytest.raises(UserError, match=message):
        _ = Run(compose([*small, f"model.mlp._target_={OWN}.Stuck", schedules((key, [0, 9], values))])).schedules


def test_two_keys_of_one_number_are_refused(small):
    both = schedules(("model.mlp.a", [0, 9], [1, 2]), ("model.mlp.b", [0, 9], [1, 2]))
    with pytest.raises(UserError, match=r"both it and model.mlp.a"):
        Run(compose([*small, f"model.mlp._target_={OWN}.Stuck", both])).check()
