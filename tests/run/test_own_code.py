"""A run knows the user's code that trained it, and keeps a copy."""

import re
import shlex
import shutil

import pytest

from tests.experiments import assert_identical
from tests.harness import Command, read_metrics

FILES = {
    "model/mine.yaml": "_target_: research.models.Scaled\nwidth: 16",
    "model/made.yaml": "_target_: research.models.make\nmlp_width: 8",
    "model/file.yaml": "_target_: research.models.hooked\nshift: pathlib.Path(__file__).with_name('a').stat().st_size",
    "model/random.yaml": "_target_: research.models.hooked\nshift: torch.rand(16)",
    "research/a": "data",
    "research/__init__.py": "",
    "research/models.py": """
from lmexp.models import Decoder

class Scaled(Decoder):
    def __init__(self, vocab_size: int, width: int, gain: float = 1.0):
        super().__init__(vocab_size=vocab_size, width=width, layers=1, heads=2)
        self.gain = gain

    def for_layers(self, context, hidden, window):
        from .layers.scale import SCALE  # only once it runs
        hidden.mul_(SCALE * self.gain)
        return super().for_layers(context, hidden, window)

def make(vocab_size: int, mlp_width: int):
    return Decoder(vocab_size=vocab_size, width=16, layers=1, heads=2, mlp_width=2 * mlp_width)

def hooked(vocab_size: int, shift: str):
    import pathlib, torch
    model, value = make(vocab_size, 8), eval(shift)
    model.blocks["0"].register_forward_hook(lambda _, __, hidden: hidden + value)
    return model
""",
    "research/layers/scale.py": "SCALE = 1.0",
    "plot.py": "print('no part of the experiment')",
}


@pytest.fixture
def command(small, tmp_path):
    for name, text in FILES.items():
        (tmp_path / "own" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "own" / name).write_text(text)
    shared = [each for each in small if not each.startswith("model.")]
    return [*shared, "--config-dir", "own", "model=mine", "train.steps=2"]


def edit(lmexp: Command):
    (lmexp.folder / "own" / "research" / "layers" / "scale.py").write_text("SCALE = 30.0")


def advised(done, choice):
    return shlex.split(re.search(f"To {choice}: lmexp (.*)", done.stderr)[1])


@pytest.mark.full
def test_after_an_edit_a_run_goes_on_with_its_copy_unless_it_is_given_other_code(lmexp, command):
    lmexp(*command, "run.dir=whole")
    lmexp(*command, "run.dir=half", "train.stop_at=1")
    (lmexp.folder / "own" / "plot.py").write_text("")
    before = lmexp("eval", "half", "--json")
    assert "changed" not in before.stderr
    edit(lmexp)
    after = lmexp("eval", "half", "--json")
    assert after.json == before.json
    assert after.stderr.count("research/layers/scale.py.") == 1 and "models.py" not in after.stderr
    advice = re.search(r"add (--config-dir \S+)", after.stderr)[1].split()
    assert lmexp("eval", "half", "--json", *advice).json != before.json
    for arguments in (["fork", "half", "run.dir=fork"], ["reproduce", "whole", "run.dir=again"]):
        lmexp(*arguments)
        assert_identical(lmexp.folder / arguments[-1].removeprefix("run.dir="), lmexp.folder / "whole")

    refusal = lmexp(*command, "run.dir=half", status=2)
    shutil.copytree(lmexp.folder / "half", lmexp.folder / "paused")
    lmexp(*advised(refusal, "go on with the new code"))
    assert "resumed after its code had changed" in lmexp("compare", "half", "whole").output
    (lmexp.folder / "half").rename(lmexp.folder / "edited")
    (lmexp.folder / "paused").rename(lmexp.folder / "half")
    lmexp(*advised(refusal, "go on with the run's copy"))
    assert_identical(lmexp.folder / "half", lmexp.folder / "whole")

    refusal = lmexp(*command, "run.dir=whole", status=2)  # which has finished
    assert "step 4/4" in lmexp(*advised(refusal, "go on with the new code")).output
    lmexp(*advised(refusal, "start afresh"))
    assert read_metrics(lmexp.folder / "whole_2") != read_metrics(lmexp.folder / "whole")


def test_a_run_that_has_no_weights_starts_again_with_the_mended_code(lmexp, command):
    lmexp(*command, "run.dir=run", "train.stop_at=1")
    shutil.rmtree(lmexp.folder / "run/checkpoints")
    edit(lmexp)
    lmexp(*command, "run.dir=run")


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("self.head.extra = torch.nn.Linear(2, 3, bias=False)", "head.extra.weight: absent -> (3, 2)"),
        ("self.head.norm = torch.nn.Identity()", "head.norm.weight: (16,) -> absent"),
        ("self.head.norm = torch.nn.PReLU()", "head.norm.weight: (16,) -> (1,)"),
    ],
)
def test_a_resume_refuses_an_edit_that_changes_the_parameters_and_records_nothing(lmexp, command, line, named):
    lmexp(*command, "run.dir=run", "train.stop_at=1")
    before = {file: file.read_bytes() for file in (lmexp.folder / "run").glob("*.json")}
    edited = "import torch" + FILES["research/models.py"].replace("self.gain = gain", f"self.gain = gain; {line}")
    (lmexp.folder / "own/research/models.py").write_text(edited)
    assert named in lmexp("resume", "run", "--config-dir", "own", status=2).stderr
    assert {file: file.read_bytes() for file in before} == before


def test_an_edit_that_trained_no_step_is_not_the_runs_code(lmexp, command):
    lmexp(*command, "run.dir=whole")
    lmexp(*command, "run.dir=half", "train.stop_at=1")
    scale = lmexp.folder / "own/research/layers/scale.py"
    scale.write_text("SCALE = None")
    assert "TypeError" in lmexp("resume", "half", "--config-dir", "own", status=2).stderr
    scale.write_text(FILES["research/layers/scale.py"])
    assert "changed" not in lmexp("resume", "half").stderr
    report = lmexp("compare", "half", "whole", "--json").json
    assert len(report["groups"]) == 1 and not any("code" in warning for warning in report["warnings"])


def test_the_copy_stands_in_for_code_that_is_gone(lmexp, command):
    lmexp(*command, "run.dir=whole", "parallel=ddp")
    lmexp(*command, "run.dir=half", "parallel=ddp", "train.stop_at=1")
    shutil.rmtree(lmexp.folder / "own")
    (lmexp.folder / "half").rename(lmexp.folder / "moved")
    for arguments in (["eval", "moved"], ["export", "moved", "out"], ["fork", "moved"], ["resume", "moved"]):
        assert "Using the run's copy" in lmexp(*arguments).stderr
    assert_identical(lmexp.folder / "moved", lmexp.folder / "whole")


@pytest.mark.full
def test_a_sweep_widened_after_an_edit_stops_and_is_not_pooled(lmexp, command):
    lmexp("-m", *command, "seed=0,1", "run.dir=sweep")
    edit(lmexp)
    refusal = lmexp("-m", *command, "seed=2,1,0", "run.dir=sweep", status=2)
    assert not (lmexp.folder / "sweep/seed=2").exists() and advised(refusal, "start afresh")[-1] == "run.dir=sweep_2"
    lmexp("-m", *command, "seed=2,2", "run.dir=sweep")
    report = lmexp("compare", "sweep", "--json").json
    assert sorted([run["seed"] for run in group["runs"]] for group in report["groups"]) == [[0, 1], [2]]
    assert any("research/layers/scale.py" in warning for warning in report["warnings"])

    refusal = lmexp("-m", *command, "seed=0,3", "run.dir=sweep", status=2)
    lmexp(*advised(refusal, "go on with the run's copy"))
    groups = lmexp("compare", "sweep", "--json").json["groups"]
    assert sorted([run["seed"] for run in group["runs"]] for group in groups) == [[0, 1, 3], [2]]


@pytest.mark.full
def test_an_export_of_ones_own_class_generates_once_its_code_is_named(lmexp, command):
    lmexp(*command, "run.dir=run")
    expected = lmexp("generate", "run", "--max-tokens", 8).stdout
    edit(lmexp)
    printed = re.search("`lmexp (generate .*)`", lmexp("export", "run", "out").stdout)[1].split()
    assert "has changed" in lmexp("generate", "out", "--config-dir", "own", "--max-tokens", 1).stderr
    (lmexp.folder / "own/research/layers/scale.py").write_text(FILES["research/layers/scale.py"])
    assert "--config-dir out/code" in lmexp("generate", "out", status=2).stderr
    assert lmexp("generate", "out", "--config-dir", "own", "--max-tokens", 8).stdout == expected
    assert "that of the default data" in lmexp("eval", "out", "--config-dir", "own", "eval.loss.limit=1").stderr
    shutil.rmtree(lmexp.folder / "own")
    assert lmexp(*printed, "--max-tokens", 8).stdout == expected


@pytest.mark.full
@pytest.mark.parametrize(("model", "cause"), [("random", "other logits each time"), ("file", "FileNotFoundError")])
def test_an_export_that_would_not_be_the_trained_model_is_refused(lmexp, command, model, cause):
    lmexp(*command, f"model={model}", "run.dir=run")
    assert cause in lmexp("export", "run", "out", status=2).stderr
    assert not (lmexp.folder / "out").exists()


@pytest.mark.full
def test_a_function_that_returns_a_decoder_resumes_generates_and_exports(lmexp, command):
    lmexp(*command, "model=made", "run.dir=run", "train.stop_at=1", "parallel=ddp")
    lmexp("resume", "run")
    assert lmexp("export", "run", "out", "--json").json["architecture"] == "LlamaForCausalLM"
    assert lmexp("generate", "run", "--max-tokens", 8).stdout == lmexp("generate", "out", "--max-tokens", 8).stdout


def test_a_fork_may_change_a_key_of_ones_own_model(lmexp, command):
    lmexp(*command, "run.dir=run", "train.stop_at=1")
    lmexp("fork", "run", "model.gain=2")
    assert "model.width: 16 -> 32" in lmexp("fork", "run", "model.width=32", status=2).stderr


@pytest.mark.full
def test_another_model_is_refused_with_overrides_that_match_it(lmexp, small):
    lmexp(*small, "model.layers=1", "model.activation=relu", "train.steps=1", "run.dir=run")
    refusal = lmexp("plan", *small, "init_from=run", status=2).stderr
    lmexp("plan", *small, "init_from=run", *shlex.split(refusal.partition("To match it, add:")[2]))
