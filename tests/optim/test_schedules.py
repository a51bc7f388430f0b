import pytest
import torch

from lmexp.optim import Constant, Cosine, Linear, WarmupStableDecay


def factors(schedule):
    return [schedule(step) for step in range(1, schedule.total_steps + 1)]


def torch_factors(scheduler, steps, **settings):
    """What torch's scheduler gives after each of `steps` steps."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    schedule, rates = scheduler(optimizer, **settings), []
    for _ in range(steps):
        optimizer.step()
        schedule.step()
        rates += schedule.get_last_lr()
    return rates


@pytest.mark.parametrize("warmup", [{"warmup_steps": 4}, {"warmup_fraction": 0.5}])
def test_warmup_is_linear_and_starts_above_zero(warmup):
    assert factors(Constant(8, **warmup)) == [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]


def test_default_warmup_is_a_fiftieth_of_the_run():
    assert factors(Constant(200))[:5] == [0.25, 0.5, 0.75, 1, 1]


def test_cosine_equals_torch():
    expected = torch_factors(torch.optim.lr_scheduler.CosineAnnealingLR, 17, T_max=17, eta_min=0.1)
    assert factors(Cosine(20, warmup_steps=3, floor=0.1))[3:] == pytest.approx(expected)


def test_linear_equals_torch():
    settings = {"start_factor": 1.0, "end_factor": 0.2, "total_iters": 17}
    expected = torch_factors(torch.optim.lr_scheduler.LinearLR, 17, **settings)
    assert factors(Linear(20, warmup_steps=3, floor=0.2))[3:] == pytest.approx(expected)


@pytest.mark.parametrize(("decay", "tail"), [("linear", [2 / 3, 1 / 3]), ("cosine", [0.75, 0.25])])
def test_wsd_is_flat_until_its_decay(decay, tail):
    schedule = WarmupStableDecay(8, warmup_steps=2, decay_fraction=0.25, decay=decay)
    assert factors(schedule) == pytest.approx([0.5, 1, 1, 1, 1, 1, *tail])


@pytest.mark.parametrize("kind", [Constant, Cosine, Linear, WarmupStableDecay])
def test_no_update_of_a_short_run_is_wasted(kind):
    for total in range(1, 6):
        for warmup in range(8):
            assert all(0 < factor <= 1 for factor in factors(kind(total, warmup_steps=warmup)))
