"""DeepSpeed's engines as one of 64 ranks on the meta device. How often they wait and send is the library's affair."""

import os
import sys
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest

from lmexp.optim import AdamW
from lmexp.parallel import DeepSpeed, DeepSpeedPipeline
from lmexp.parallel.deepspeed.library import load_deepspeed
from tests.parallel.deepspeed.training import Experiment
from tests.parallel.meta_device import Meta, Watch, apart, fake_job

pytestmark = pytest.mark.full

RANKS, RANK, DEVICE_INDEX = 64, 1, 5
LAYOUTS = {
    **{f"zero{stage}": partial(DeepSpeed, stage) for stage in range(4)},
    "pipeline": partial(DeepSpeedPipeline, 2, 1),
}


def take_steps(layout):
    """The groups made, the devices that DeepSpeed asked for by number, and what the start and two steps did."""
    accelerator, asked_for = load_deepspeed("cpu").get_accelerator(), set()

    def device_name(index=None):
        asked_for.add(index)
        return "meta"

    utilities = sys.modules["deepspeed.runtime.zero.utils"]

    def agree_with_rank_0(values, real=utilities.get_lst_from_rank0):
        real(values)
        return values

    utilities.get_lst_from_rank0 = agree_with_rank_0
    utilities.assert_lst_len_same_as_other_ranks = lambda values: None
    os.environ.update(RANK=str(RANK), LOCAL_RANK=str(RANK), WORLD_SIZE=str(RANKS))
    experiment = Experiment(
        partial(AdamW), rows=RANKS, micro_batch_size=1, shape={"layers": 4, "heads": 4, "tie_embeddings": True}
    )
    spec = replace(experiment.spec(), hardware=Meta())
    spec.hardware.device_index = DEVICE_INDEX
    dims = layout.arrange(spec, RANKS)
    on_meta = {"device_name": device_name, "current_device_name": device_name, "current_device": device_name}
    with fake_job(RANK, RANKS) as made, patch.multiple(accelerator, **on_meta):
        with Watch() as start:
            strategy = layout.start(spec, dims, None)
        with Watch() as steps:
            for step in (1, 2):
                strategy.train_step(experiment.batch(step, slice(RANK, None, strategy.share.stride)), step, 1.0)
    assert os.environ["LOCAL_RANK"] == str(RANK)
    return made, {int(index) for index in asked_for - {None}}, start, steps


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_step_keeps_to_its_device_and_the_groups_of_the_start(name):
    made, devices, start, steps = apart(take_steps, LAYOUTS[name]())
    assert devices == {DEVICE_INDEX}
    assert len({*made, tuple(range(RANKS))}) == len(made) + 1, "equal groups were made twice"
    assert steps.groups <= start.groups, "a communicator would be made in mid-step"
    if name != "pipeline":
        assert any(count for (kind, _), count in steps.in_backward.items() if kind != "all_gather")
