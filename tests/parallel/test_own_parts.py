"""A model and an optimizer of a user's own train under every layout as they do in plain torch."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from lmexp.errors import UserError
from lmexp.models import StagedModel
from lmexp.optim import AdamW, Muon
from lmexp.parallel import DeepSpeed, DeepSpeedPipeline, Mesh
from lmexp.parallel.blocks import tune_blocks
from tests.harness import on_ranks
from tests.parallel.deepspeed.training import (
    VOCABULARY,
    assert_same,
    assert_same_state,
    train,
    train_plainly,
)
from tests.parallel.own_parts import (
    STEPS,
    WIDTH,
    Block,
    Embedding,
    Head,
    OwnGroups,
    Routing,
    SkippingBlocks,
)

pytestmark = pytest.mark.full

LAYOUTS = {
    "ddp": Mesh,
    "fsdp": partial(Mesh, zero_stage=3),
    "pipeline": partial(Mesh, stages=2),
    "tp": partial(Mesh, tp=2),
    **{f"zero{stage}": partial(DeepSpeed, stage) for stage in range(4)},
    "zero2_offload": partial(DeepSpeed, 2, offload=True),
    "deepspeed_pipeline": partial(DeepSpeedPipeline, 2, 1),
}
ON_FOUR_RANKS = {
    "hsdp": partial(Mesh, zero_stage=2, replicate=2),
    "tp_fsdp": partial(Mesh, zero_stage=3, tp=2),
    "pipeline_ddp": partial(Mesh, stages=2),
    "pipeline_fsdp": partial(Mesh, zero_stage=3, stages=2),
    **{f"deepspeed_pipeline{stage}": partial(DeepSpeedPipeline, 2, stage) for stage in range(2)},
}


ADAMW = partial(AdamW, lr=1e-2, eps=1e-5)


def train_whole_and_resumed(layouts, experiment, folder):
    results = {}
    for name, layout in layouts.items():
        whole = train(layout(), experiment, STEPS, folder / name / "whole")
        train(layout(), experiment, STEPS[:3], folder / name / "first")
        results[name] = whole, train(layout(), experiment, STEPS[3:], folder / name / "rest", folder / name / "first")
    return results


@pytest.mark.parametrize(
    ("ranks", "optimizer", "names"),
    [
        (2, partial(OwnGroups), ["ddp", "fsdp", "pipeline", "zero0", "zero2", "deepspeed_pipeline"]),
        (2, ADAMW, ["zero1", "zero3"]),
        (2, partial(OwnGroups), ["tp", "zero1", "zero2_offload", "zero3"]),
        (2, partial(torch.optim.Adagrad, eps=1e-3), ["zero2", "zero3"]),
        (2, partial(Muon, weight_decay=0.1), ["ddp", "fsdp", "zero0"]),
        (4, partial(OwnGroups), list(ON_FOUR_RANKS)),
    ],
    ids=["sgd", "adamw", "sgd_others", "adagrad", "muon", "four_ranks"],
)
def test_layouts_equal_one_process_and_resume_bit_for_bit(tmp_path, ranks, optimizer, names):
    experiment = Routing(optimizer, activation_checkpointing=optimizer is ADAMW)
    expected = train_plainly(experiment, STEPS)
    never_used = "blocks.0.rare.branches.2.weight"
    assert expected.state[f"model/{never_used}"].equal(experiment.spec().initial_weight(never_used))
    layouts = {name: (LAYOUTS | ON_FOUR_RANKS)[name] for name in names}
    for name, (whole, resumed) in on_ranks(ranks, train_whole_and_resumed, layouts, experiment, tmp_path)[0].items():
        assert_same(whole, expected, name, tolerance=1e-3 if optimizer.func is Muon else 1e-5)
        assert_same_state(resumed.state, whole.state, name, tolerance=0)


def test_gradients_of_two_dtypes_meet_in_a_sharded_pipeline(tmp_path):
    experiment = Routing(partial(OwnGroups))
    layout = ON_FOUR_RANKS["pipeline_fsdp"]()
    trained = on_ranks(4, train, layout, replace(experiment, precision="bf16_mixed"), STEPS, tmp_path)[0]
    assert_same(trained, train_plainly(experiment, STEPS), "bf16_mixed", tolerance=0.1)


def test_a_block_that_is_listed_twice_is_recomputed():
    model, spec = StagedModel(Embedding(), [Block()] * 2, Head(WIDTH, VOCABULARY), WIDTH), Routing().spec()
    ids, calls = torch.ones(2, 4, dtype=torch.int64), []
    model.blocks["0"].up.register_forward_hook(lambda *_: calls.append(1))
    tune_blocks(model, spec, recomputation=True)
    model(ids, ids, ids).backward()
    assert len(calls) == 4


def refuse_skipped_blocks(folder):
    # In their first pass the ranks skip different blocks; in the second case, only after a pass that skips none.
    for name, steps in (("fsdp", [1]), ("fsdp", [2, 4]), ("zero3", [1])):
        with pytest.raises(UserError, match="calls different blocks"):
            train(LAYOUTS[name](), SkippingBlocks(), steps, folder)


def test_sharded_weights_refuse_skipped_blocks(tmp_path):
    on_ranks(2, refuse_skipped_blocks, tmp_path)
