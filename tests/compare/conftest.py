import math

import pytest

from lmexp.store import RunFolder


@pytest.fixture
def write_run(tmp_path):
    """Write a run folder whose metrics end at `value`, as if launched with the overrides in `typed`."""

    def write(value, seed=0, typed=None, derived=None, status="finished", name=None, steps=4, **provenance):
        folder = tmp_path / "sweep" / (name or f"job{len(list(tmp_path.glob('sweep/*'))):02}")
        folder.mkdir(parents=True)
        config = {"seed": seed, "tokenizer": {}, "run": {"dir": str(folder), "name": folder.name}}
        for key, setting in ((typed or {}) | (derived or {})).items():
            *parents, leaf = key.split(".")
            node = config
            for parent in parents:
                node = node.setdefault(parent, {})
            node[leaf] = setting

        run = RunFolder(folder)
        overrides = [f"seed={seed}", *(f"{key}={setting}" for key, setting in (typed or {}).items())]
        run.write_provenance({"overrides": overrides} | provenance)
        run.write_config(config)
        for step in range(1, steps + 1):
            now = math.nan if value is None else value + (steps - step)
            metrics = dict.fromkeys(["train/loss", "val/loss", "val/bits_per_byte", "piqa/acc"], now)
            run.append_metrics({"step": step, "tokens": 100 * step} | metrics)
        if status:
            run.write_result(status)
        return folder

    return write


@pytest.fixture
def sweep(tmp_path):
    return tmp_path / "sweep"
