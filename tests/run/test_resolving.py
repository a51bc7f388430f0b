"""A config flows one way: it is resolved, frozen, and only then built."""

import copy
import pickle

import pytest

from lmexp.config import compose
from lmexp.run import Run


def test_resolving_leaves_its_input_alone_and_is_complete_before_any_part_is_built(small):
    given = compose([*small, "tokenizer=chars", "train.steps=null"])
    before = copy.deepcopy(given)
    run = Run(given)
    resolved = copy.deepcopy(run.config)
    assert resolved["tokenizer"]["alphabet"] and resolved["train"]["steps"] == 400
    assert resolved["model"]["vocab_size"] == len(resolved["tokenizer"]["alphabet"]) + 1
    run.check()
    assert given == before and run.config == resolved == Run(resolved).config


def test_nothing_can_write_into_a_runs_config(small):
    run = Run(compose(small))
    for each in (run, pickle.loads(pickle.dumps(run))):
        with pytest.raises(TypeError, match="frozen"):
            each.config["model"]["width"] = 8
        with pytest.raises(TypeError, match="frozen"):
            each.config["train"].update(steps=1)
