"""How a ladder spends its budget, with simulated runs in place of training."""

import copy
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.ladders import LOSSES, Simulated, first_plan, planner
from lmexp.scaling.ladder import Ladder
from lmexp.scaling.plan import Budget
from lmexp.scaling.record import Entry, Record, read_record


def new_record():
    return Record(copy.deepcopy(first_plan()), "val/loss", [Entry("baseline"), Entry("idea")])


def simulated(record, multiplier):
    return Simulated(record, lambda size, tokens: multiplier, 0.95, np.random.default_rng(0))


def climb(record, trainer, save=lambda: None):
    trainer.record = record
    Ladder(record, record.variants, trainer, planner(), save).climb()
    return record


def seeds_by_size(record, entry):
    cells = [run.cell for run in entry.runs if run.cell.seed != record.plan.all_seeds[-1]]
    return [len({cell.seed for cell in cells if cell.size == size}) for size in range(len(record.plan.sizes))]


@pytest.mark.parametrize(("multiplier", "seeds"), [(1.4, [3, 3]), (1, [8, 3])])
def test_seeds_are_added_until_the_answer_is_clear(multiplier, seeds):
    record = new_record()
    climb(record, simulated(record, multiplier))
    assert [seeds_by_size(record, each) for each in record.variants] == [[8, 3], seeds]


@pytest.mark.parametrize(("multiplier", "seeds"), [(1.4, [3, 3, 3]), (1, [8, 8])])
def test_a_larger_budget_buys_seeds_for_an_unclear_answer_and_else_a_size(monkeypatch, multiplier, seeds):
    monkeypatch.setitem(LOSSES, 64, LOSSES[48])
    record = new_record()
    climb(record, trainer := simulated(record, multiplier))
    before = copy.deepcopy(record.variants[1].runs)
    record.plan = replace(record.plan, budget=Budget(7.8e13, "FLOPs"), is_open=True)
    climb(record, trainer)
    assert seeds_by_size(record, record.variants[1]) == seeds and record.variants[1].runs[: len(before)] == before


def test_a_ladder_that_is_restarted_at_every_save_does_the_same(tmp_path):
    whole = new_record()
    climb(whole, trainer := simulated(whole, 1.05))

    def save_and_stop():
        record.write(tmp_path)
        raise SystemExit

    record, restarts = new_record(), 0
    while record.plan.is_open:
        with pytest.raises(SystemExit):
            climb(record, trainer, save_and_stop)
        record, restarts = read_record(tmp_path), restarts + 1
    assert restarts > 10 and repr(record.plan) == repr(whole.plan)
    assert [each.runs for each in record.variants] == [each.runs for each in whole.variants]
