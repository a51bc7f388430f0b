import pytest

from lmexp.commands.diff import describe
from tests.experiments import SGD, write_documents

PART = """from lmexp.models import MLP

class Scaled(MLP):
    def forward(self, hidden):
        return {} * super().forward(hidden)
"""


def test_a_layout_is_rounding_and_a_rate_is_not(lmexp, small):
    for name, change in {
        "base": "seed=0",
        "same": "seed=0",
        "ddp": "parallel=ddp",
        "faster": "optimizer.lr=0.5",
    }.items():
        lmexp(*small, *SGD, "train.steps=4", change, f"run.dir={name}")
    assert "finished at step 4 The curves are identical over the 4 steps" in lmexp("diff", "base", "same").output
    layout = lmexp("diff", "base", "ddp", "--json").json
    assert (layout["first_step"], layout["hardware"]) == (None, {"processes": [1, 2]})
    rate = lmexp("diff", "base", "faster", "--json").json
    assert (rate["config"], rate["first_step"]) == ({"optimizer.lr": [0.3, 0.5]}, 2)
    assert lmexp("diff", "base", "faster", "--json", "--tolerance", 0.5).json["first_step"] is None
    assert "rounding" not in describe(rate, 1e-5)
    assert "0.04%. That is likely rounding" in describe(rate | {"config": {}, "largest_difference": 4e-4}, 1e-5)
    assert "differ by over 1%" in describe(rate | {"config": {}, "largest_difference": 0.02}, 1e-5)
    assert layout["largest_difference"] < 1e-5 < rate["largest_difference"]
    assert "not a run folder" in lmexp("diff", "base", "absent", status=2).output


@pytest.mark.full
def test_edited_code_and_data_under_one_config(lmexp, small, tmp_path):
    (tmp_path / "mine").mkdir()
    for seed, factor in enumerate(["1", "0.25"]):
        (tmp_path / "mine" / "part.py").write_text(PART.format(factor))
        data = write_documents(tmp_path / "own.jsonl", seed=seed)
        lmexp(
            *small,
            f"data.path={data}",
            "-cd",
            "mine",
            "model.mlp._target_=part.Scaled",
            "train.steps=1",
            f"run.dir={seed}_run",
        )
    report = lmexp("diff", "0_run", "1_run", "--json").json
    assert (report["config"], list(report["code"]), report["first_step"]) == ({}, ["part.py"], 1)
    assert set(report["data"]) == {"train", "validation"}
    assert "+        return 0.25 * super()" in lmexp("diff", "0_run", "1_run").stdout
