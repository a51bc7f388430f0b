"""Experts, slices of rows and the current families train under every layout as one process does."""

import pytest
import torch

from tests.experiments import SGD, assert_close, assert_identical
from tests.harness import read_checkpoint, read_metrics
from tests.parallel.cases import MODELS

SP = "parallel.tp=2 parallel.sequence_parallel=true"
RECOMPUTE = "train.activation_checkpointing=true"
MAIN = [("row", "parallel=ep"), ("row", "parallel=cp")]
OTHERS = [
    ("bias", f"parallel=fsdp parallel.ep=2 hw.devices=4 {RECOMPUTE}"),
    ("previous_step", "parallel=ep parallel.stages=2"),
    ("gemma", "parallel=fsdp parallel.cp=4"),
    ("olmo", f"parallel=cp {SP}"),
    ("gpt2", f"{SP} {RECOMPUTE}"),
    ("previous_step", "parallel=ep hw.devices=4"),
    ("row", "parallel=fsdp parallel.ep=2 train.activation_checkpointing=selective"),
    ("row", "parallel=hsdp parallel.ep=2 parallel.offload=true parallel.zero_stage=2"),
    ("bias", "parallel=fsdp parallel.ep=2 parallel.stages=2"),
    ("previous_step", f"parallel=ep parallel.cp=2 {SP} {RECOMPUTE}"),
    ("bias", "parallel=deepspeed parallel.zero_stage=3"),
    ("previous_step", "parallel=deepspeed_pipeline"),
    ("row", "parallel=fsdp"),
    ("gpt2", f"parallel=cp parallel.stages=2 {RECOMPUTE}"),
    ("olmo", "parallel=cp hw.devices=4"),
    ("gemma", f"parallel=fsdp {SP}"),
    ("gemma", f"parallel=pipeline {SP}"),
    ("row", f"parallel=fsdp parallel.ep=2 parallel.cp=2 train.compile=true {RECOMPUTE}"),
    ("olmo", f"{SP} train.compile=true"),
]
STEPS = [*SGD, "train.steps=5", "eval.loss.every=3"]


def assert_same_values(run, reference, prefixes):
    for ours, theirs in zip(read_metrics(run), read_metrics(reference), strict=True):
        wanted = {key: value for key, value in theirs.items() if key.startswith(prefixes)}
        assert wanted and {key: ours[key] for key in wanted} == pytest.approx(wanted, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(("model", "layout"), MAIN + [pytest.param(*each, marks=pytest.mark.full) for each in OTHERS])
def test_it_equals_one_process(lmexp, small, one_process, model, layout):
    experiment = [*STEPS, *MODELS[model].split()]
    lmexp(*small, *experiment, *layout.split(), "train.micro_batch_size=2", "run.dir=run")
    assert_close(lmexp.folder / "run", one_process(*experiment), 1e-5)
    assert_same_values(lmexp.folder / "run", one_process(*experiment), ("train/", "expert_load"))


@pytest.mark.full
@pytest.mark.parametrize("model", ["previous_step", "bias"])
def test_a_mixture_passes_through_the_layouts_with_muon(lmexp, small, one_process, model):
    tour = ["parallel=ep", "parallel=fsdp parallel.ep=2 hw.devices=4", "parallel=cp parallel.tp=2", "parallel=single"]
    experiment = [*MODELS[model].split(), "train.steps=6", "train.ema_decay=0.5", "train.skip_steps=[3]"]
    lmexp(*small, *experiment, "parallel=pipeline", "train.stop_at=2", "run.dir=run")
    for step, layout in enumerate(tour, start=3):
        lmexp("resume", "run", "hw.devices=null", "parallel=auto", *layout.split(), f"train.stop_at={step}")
    assert_close(lmexp.folder / "run", one_process(*experiment), 1e-4)


@pytest.mark.full
def test_a_resume_in_mixed_precision_repeats_every_bit(lmexp, small):
    experiment = [*small, *MODELS["bias"].split(), "parallel=fsdp", "parallel.ep=2", "parallel.cp=2", "train.steps=4"]
    experiment += ["precision=bf16_mixed", "model.dropout=0.1"]
    lmexp(*experiment, "run.dir=whole")
    lmexp(*experiment, "run.dir=parts", "train.stop_at=2")
    lmexp("resume", "parts")
    assert_identical(lmexp.folder / "parts", lmexp.folder / "whole")


@pytest.mark.full
def test_the_bias_moves_against_the_load_of_the_whole_step(lmexp, small):
    lmexp(*small, *MODELS["bias"].split(), "model.mlp.experts=2", "model.mlp.top_k=1", "train.steps=1", "run.dir=run")
    (record,), weights = read_metrics(lmexp.folder / "run"), read_checkpoint(lmexp.folder / "run")
    largest, smallest = (record[f"expert_load_{each}/blocks.0"] for each in ("max", "min"))
    assert largest > 1 and largest + smallest == pytest.approx(2) and "train/balance" not in record
    assert sorted(weights["blocks.0.mlp.router.bias"].tolist()) == pytest.approx([-1e-3, 1e-3])


@pytest.mark.full
def test_each_way_of_balancing_evens_the_load(lmexp, small):
    def worst_load(balance):
        lmexp(*small, "model/mlp=moe", "train.steps=120", f"model.mlp.balance={balance}", f"run.dir={balance}")
        last = read_metrics(lmexp.folder / balance)[-20:]
        return sum(max(each[f"expert_load_max/blocks.{index}"] for index in range(3)) for each in last) / 20

    unbalanced = worst_load("none")
    assert all(worst_load(balance) - 1 < 0.7 * (unbalanced - 1) for balance in ("row", "previous_step", "bias"))


PARTS = """
import torch
from lmexp.models import MLP, Attention, Block, MoE

class Lopsided(MoE):
    def __init__(self, config):
        super().__init__(config, experts=4, balance="bias")
        self.router.bias.data.copy_(torch.tensor([9.0, 9.0, 0.0, 0.0]))

class Gated(Attention):
    def forward(self, hidden, context):
        return super().forward(hidden, context) * hidden.sigmoid() * (1 + context.positions[..., None] / 9)

class Penalised(MLP):
    def forward(self, hidden):
        size = hidden.abs().mean(-1)
        def penalty(training):
            return size * training.row_sums(size[..., None])[..., 0] / 9
        return super().forward(hidden), {"penalty": penalty}

class RowMean(MLP):
    def forward(self, hidden):
        return super().forward(hidden), {"penalty": hidden.mean(-1) * hidden.mean((1, 2))[:, None]}

class Mixer(Attention):
    def forward(self, hidden, context):
        return context.visible[:, 0].to(hidden.dtype) @ hidden

class SameBlock(Block):
    pass

class OwnBlock(Block):
    def forward(self, hidden, context):
        return super().forward(hidden, context) / 2
"""


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    (folder / "scale_parts.py").write_text(PARTS)
    return f"--config-dir={folder}"


@pytest.mark.full
@pytest.mark.parametrize("layout", ["parallel=ep", "parallel=fsdp parallel.ep=2"])
def test_a_rank_may_receive_no_token(lmexp, small, one_process, parts, layout):
    experiment = [*STEPS, parts, "model.mlp._target_=scale_parts.Lopsided"]
    lmexp(*small, *experiment, *layout.split(), "run.dir=run")
    assert set(read_metrics(lmexp.folder / "run", "expert_load_max/blocks.1")) == {2}
    assert_close(lmexp.folder / "run", one_process(*experiment), 1e-5)


@pytest.mark.full
def test_own_parts_train_on_slices(lmexp, small, one_process, parts):
    experiment = [
        *STEPS,
        parts,
        "model.attention._target_=scale_parts.Gated",
        "model.mlp._target_=scale_parts.Penalised",
        "model.block._target_=scale_parts.SameBlock",
    ]
    experiment += ["monitor=[activations,gradients]", "monitor.activations.every=1"]
    lmexp(*small, *experiment, "parallel=cp", *SP.split(), "run.dir=run")
    assert_close(lmexp.folder / "run", one_process(*experiment), 1e-5)
    assert_same_values(
        lmexp.folder / "run", one_process(*experiment), ("train/", "activation", "attention", "grad_norm")
    )


@pytest.mark.full
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("parallel=ep", "add model/mlp=moe"),
        ("parallel=ep model/mlp=moe model.mlp.experts=3", "does not divide the 3 experts"),
        ("parallel=ep model/mlp=moe hw.devices=3", "parallel.ep=2 needs a multiple of 2"),
        ("parallel=cp data.seq_len=15", "use data.seq_len=16"),
        ("parallel.cp=8", "does not divide model.heads=4"),
        (f"{SP} model.dropout=0.1", "the same dropout mask"),
        ("parallel.sequence_parallel=true", "set parallel.tp=2"),
        ("parallel=cp model.mlp._target_=scale_parts.RowMean", "only a slice of each row"),
        ("parallel=cp model.attention._target_=scale_parts.Mixer", "only a slice of each row"),
        (f"{SP} model.block._target_=scale_parts.OwnBlock", "needs the built-in block"),
        ("model/mlp=moe quantize=int8_mixed", "only to FP8"),
        ("quantize=fp8 model.mlp_width=40", "multiples of 16"),
        ("quantize=fp8 quantize.recipe=tensorwise", "rowwise"),
        ("quantize=fp8 parallel=tp", "tensor parallelism cuts"),
    ],
)
def test_what_cannot_work_is_refused(lmexp, small, parts, overrides, message):
    assert message in lmexp(*small, parts, *overrides.split(), "run.dir=run", status=2).output
    assert not (lmexp.folder / "run").exists()


@pytest.mark.full
def test_no_tensor_parallel_rank_holds_the_whole_vocabulary(lmexp, small):
    import torch.distributed.checkpoint as dcp

    lmexp(*small, "parallel=tp", "train.steps=1", "run.dir=run")
    entries = dcp.FileSystemReader(lmexp.folder / "run/checkpoints/step_1").read_metadata().state_dict_metadata
    for name in ("model/embedding.tokens.weight", "model/head.output.weight"):
        assert sorted(chunk.sizes[0] for chunk in entries[name].chunks) == [128, 129]


@pytest.mark.full
def test_replicas_of_divided_experts_equal_plain_replicas(lmexp, small):
    experiment = [*small, *STEPS, *MODELS["bias"].split(), "sync=diloco", "sync.diloco.every=2", "sync.replicas=2"]
    lmexp(*experiment, "run.dir=plain")
    lmexp(*experiment, "parallel=ep", "run.dir=divided")
    assert_close(lmexp.folder / "divided", lmexp.folder / "plain", 1e-5)
    assert torch.any(read_checkpoint(lmexp.folder / "plain")["blocks.0.mlp.router.bias"])
