"""Each run gets its own version of the user's modules, in a process that may hold others of the same names."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import lmexp as api
from lmexp.errors import UserError
from tests.experiments import assert_identical
from tests.harness import read_metrics

MLP = """
import torch

class Scaled(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.mix = torch.nn.Linear(config.width, config.width, bias=False)

    def forward(self, hidden):
        import own_scale  # only once it runs
        return self.mix(hidden) * own_scale.SCALE
"""
IDS = torch.arange(8)[None]


@pytest.fixture
def own(small, tmp_path, monkeypatch):
    """A part in a config folder, whose helper is found on Python's path."""
    monkeypatch.chdir(tmp_path)
    for folder in "mine", "helpers":
        Path(folder).mkdir()
    monkeypatch.syspath_prepend(tmp_path / "helpers")
    Path("mine/own_mlp.py").write_text(MLP)
    set_scale(1)
    yield [*small, "model.mlp._target_=own_mlp.Scaled", "train.steps=2"]
    for name in "own_mlp", "own_scale":
        sys.modules.pop(name, None)


def set_scale(scale):
    Path("helpers/own_scale.py").write_text(f"SCALE = {scale}")


def test_two_versions_side_by_side_and_the_hosts_own(own):
    api.train(*own, "run.dir=old", config_dir="mine")
    expected = api.load("old")[0](IDS)
    hosts = importlib.import_module("own_scale")
    set_scale(9)
    api.train(*own, "run.dir=new", config_dir="mine")  # which the host's module knows nothing of
    assert read_metrics("new") != read_metrics("old")
    old, new, edited = api.load("old")[0], api.load("new")[0], api.load("old", config_dir="helpers")[0]
    set_scale(5)
    assert torch.equal(old(IDS), expected) and not torch.allclose(edited(IDS), expected)
    assert torch.equal(new(IDS), api.load("new")[0](IDS)) and torch.equal(old(IDS), expected)
    assert api.evaluate("old", config_dir="mine")["val/loss"] == pytest.approx(read_metrics("old", "val/loss")[-1])
    assert sys.modules["own_scale"] is hosts and hosts.SCALE == 1 and "own_mlp" not in sys.modules


@pytest.mark.parametrize("layout", ["single", pytest.param("ddp", marks=pytest.mark.full)])
def test_a_teacher_keeps_its_version_beside_the_students(own, layout):
    api.train(*own, "run.dir=teacher", config_dir="mine")
    Path("mine/frozen_mlp.py").write_text(MLP.replace("import own_scale", "pass").replace("own_scale.SCALE", "9"))
    distill = [*own, "objective=distill", "objective.teacher=teacher", f"parallel={layout}"]
    api.train(*distill, "model.mlp._target_=frozen_mlp.Scaled", "run.dir=expected", config_dir="mine")
    set_scale(9)
    api.train(*distill, "run.dir=student", config_dir="mine")
    assert_identical("student", "expected")


def test_starting_from_weights_whose_class_was_edited_needs_a_choice(own):
    api.train(*own, "run.dir=base", config_dir="mine")
    api.train(*own, "init_from=base", "run.dir=expected", config_dir="mine")
    set_scale(9)
    with pytest.raises(UserError, match=r"own_scale\.py.*\n.*config_dir=.*base/code.*\n.*config_dir=.*helpers"):
        api.train(*own, "init_from=base", config_dir="mine")
    api.train(*own, "init_from=base", "run.dir=old", config_dir=["mine", *Path("base/code").iterdir()])
    assert_identical("old", "expected")
    assert api.train(*own, "init_from=base", config_dir=["mine", "helpers"]).metrics != read_metrics("expected")


def test_a_run_without_a_copy_refuses_edited_code_unless_it_is_given(own):
    api.train(*own, "run.dir=run", config_dir="mine")
    shutil.rmtree("run/code")
    provenance = json.loads(Path("run/provenance.json").read_text())
    provenance["code"]["plot.py"] = "0" * 16  # as the first release recorded every file of the folder
    Path("run/provenance.json").write_text(json.dumps(provenance))
    Path("mine/plot.py").touch()
    api.load("run")
    set_scale(9)
    with pytest.raises(UserError, match="no copy"):
        api.load("run")
    api.load("run", config_dir="helpers")


@pytest.mark.parametrize("edited", ["class", "helper"])
def test_an_inline_class_that_has_changed_is_refused_unless_its_folder_is_given(own, monkeypatch, edited):
    monkeypatch.setitem(sys.modules, "__main__", main := type(sys)("__main__"))
    cell = "import own_scale\n" + MLP.replace("import own_scale", "pass")
    exec(cell, vars(main))
    command = [*own, "model.mlp._target_=__main__.Scaled", "run.dir=run"]
    api.train(*command, "train.stop_at=1")
    exec(cell, vars(main))
    api.load("run")
    exec(cell.replace("* own", "+ own"), vars(main)) if edited == "class" else set_scale(9)
    for call in (lambda: api.load("run"), lambda: api.resume("run"), lambda: api.train(*command)):
        with pytest.raises(UserError, match=r"has changed .*__main__\.Scaled"):
            call()
    assert api.resume("run", config_dir=".").status == "finished"


@pytest.mark.full
def test_an_edit_while_a_sweep_runs_reaches_none_of_its_jobs(own, lmexp):
    Path("mine/own_scale.py").write_text("SCALE = 1")
    Path("mine/editor.py").write_text(
        "class Editor:\n    def start(self, run): open('mine/own_scale.py', 'w').write('SCALE = 9')\n"
        "    def log(self, record): pass\n    def finish(self, status): pass"
    )
    lmexp(*own, "--config-dir", "mine", "seed=1", "run.dir=expected")
    lmexp("-m", *own, "--config-dir", "mine", "logger.editor._target_=editor.Editor", "seed=0,1", "run.dir=sweep")
    assert_identical("sweep/seed=1", "expected")
    assert [each.read_text() for each in Path("sweep").rglob("own_scale.py")] == ["SCALE = 1"] * 2


@pytest.mark.parametrize(
    "line", ["from own_folder import own_scale", "import importlib; own_scale = importlib.import_module('own_late')"]
)
def test_a_loaded_part_still_imports_from_its_folder(own, line):
    Path("mine/own_folder").mkdir()
    for file in "own_folder/own_scale.py", "own_late.py":
        Path("mine", file).write_text("from own_constant import SCALE")
    Path("mine/own_constant.py").write_text("SCALE = 3")
    Path("mine/own_mlp.py").write_text(MLP.replace("import own_scale", line))
    api.train(*own, "run.dir=run", config_dir="mine")
    model = api.load("run", config_dir="mine")[0]
    assert torch.equal(model(IDS), model(IDS))
    assert not [name for name in sys.modules if name.startswith("own_")] and not any("mine" in p for p in sys.path)


@pytest.mark.parametrize(
    ("file", "target"),
    [("sched", "sched.Mine"), ("sched", "sched.scheduler"), ("yaml", "yaml.Mine"), ("time", "own_user.Mine")],
)
def test_a_file_that_another_module_hides_is_named(own, file, target):
    Path(f"mine/{file}.py").write_text("class Mine: ...\nclass scheduler: ...")
    Path("mine/own_user.py").write_text("from time import Mine")
    with pytest.raises(UserError, match=rf"mine/{file}\.py has the name of a module.*rename it"):
        api.train(*own, "~schedule", f"schedule._target_={target}", config_dir="mine")
