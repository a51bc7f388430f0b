"""A path works as the shell completes it, and whatever Hydra reads keeps its meaning."""

import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser

from lmexp.config import apply_overrides, compose
from lmexp.config.overrides import parse, with_quotes
from lmexp.errors import UserError

NAMES = [
    *("données.txt", "中文.txt", "my book.txt", " edge ", "a=b.txt", "lr=0.1,seed=0", "a,b.txt", "a, b", "a:b"),
    *("[a].txt", "[draft]", "[é]", "copy (1).txt", "int(3)", "range(3)", "{a}", "{a:b}", "it's.txt", "'a'", '"a"'),
    *("a~", "~$notes.txt", "a@b", "#1.txt", "a&b;c!", "${x}.txt", "${oc.env:HOME}", "a${b", "a\\ b", "end\\", "a\nb"),
    *("1e3", "1.10", "1_000", "007", "2024", "true", "nan", "null", "???", "-x", "*"),
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def resolved(key, text):
    section, name = key.split(".")
    return apply_overrides({"run": {"import_paths": []}, "data": {}}, [f"{key}={text}"])[section][name]


@pytest.mark.parametrize("name", NAMES)
def test_a_name_on_disk_is_that_path(name):
    Path(name).mkdir()
    for key, text in [("data.path", name), ("data.path", f"{Path.cwd()}/{name}/"), ("run.dir", f"{name}/new")]:
        assert Path(resolved(key, text)).expanduser().absolute() == Path(text).absolute()
        assert with_quotes(once := with_quotes([f"{key}={text}"])) == once


@pytest.mark.parametrize("name", ["é", "a b (1)", "lr=0.1,seed=0", "[a]", "it's", "1.10", "true", "a${b", "~new"])
def test_a_new_run_folder_has_the_name_that_was_typed(name):
    assert Path(resolved("run.dir", name)).expanduser().absolute() == Path(name).absolute()


def test_home_and_interpolations_work_beside_other_marks(monkeypatch):
    monkeypatch.setenv("HOME", "/home/zoë")
    assert Path(resolved("data.path", "~/é.txt")).expanduser() == Path("/home/zoë/é.txt")
    config = compose(["data=text", "seed=3", "run.dir=é/${seed}", "data.path=${oc.env:HOME,x}/é", "run.name=n°1"])
    assert (config["run"]["dir"], config["data"]["path"], config["run"]["name"]) == ("é/3", "/home/zoë/é", "n°1")


@pytest.mark.parametrize("on_disk", [False, True])
def test_sweeps_and_lists_of_paths(on_disk):
    names = ["é.txt", "ü (2).txt", "plain.txt", *["lr=0.1,seed=0", "lr=0.1", "it's", "${x}"] * on_disk]
    for name in names * on_disk:
        Path(name).touch()
    assert resolved("data.path", f"[{','.join(names)}]") == names
    (sweep,) = parse([f"data.path={','.join(names)}"])
    assert [resolved("data.path", each) for each in sweep.sweep_string_iterator()] == names


@pytest.mark.parametrize(
    "override",
    [
        *("seed=1", "seed=1,2", "data=text", "data.val_path=null", "run.dir=null", "run.dir=", "~data.path"),
        *("data.path=a,b", "data.path=[a,b]", "data.path='a'", "data.path=a\\ b", "data.path='a,b'", "data.path=x,y"),
        *("data.path=org/set", "data.path=a/*.txt", "data.path=a/${seed}", "data.path=choice(a,b)", "run.dir=a/new"),
        *("optimizer.lr=tag(log,interval(0.1,1))", "optimizer.adamw={lr:1}", "run.name=1e3", "data.path=glob(*)"),
    ],
)
def test_what_hydra_reads_keeps_its_meaning_whatever_is_on_disk(override):
    for name in ("1", "1,2", "1e3", "text", "null", "a", "b", "a,b", "[a,b]", "'a'", "a b", "a\\ b", "{lr:1}"):
        Path(name).mkdir()
    assert parse([override]) == OverridesParser.create().parse_overrides([override])


@pytest.mark.parametrize("override", ["optimizer.betas=[0.9,0.95", "seed=range(1,", "run.name='a", "é=1", "a b"])
def test_broken_syntax_is_not_taken_for_text(override):
    with pytest.raises(UserError, match="Cannot read the override"):
        parse([override])


@pytest.mark.full
def test_a_sweep_over_paths_and_the_commands_that_follow_it(lmexp, small):
    names, folder = ["é (1).txt", "${ü},2.txt"], "rés [1]=a"
    source = Path(compose(small)["data"]["path"])
    names = [name.replace(".txt", source.suffix) for name in names]
    for name in names:
        shutil.copy(source, name)
    others = [each for each in small if not each.startswith("data.path=")]
    done = lmexp("-m", *others, f"data.path={','.join(names)}", "train.steps=1", f"run.dir={folder}")
    assert "tied" in lmexp(*shlex.split(done.stdout.rpartition("For the curves: lmexp ")[2])).stdout
    jobs = sorted(Path(folder).glob("data.path=*"), reverse=True)
    paths = [yaml.safe_load((job / "config.yaml").read_text())["data"]["path"].replace("\\$", "$") for job in jobs]
    assert paths == [str(Path(name).absolute()) for name in names]
    lmexp("fork", jobs[0], f"data.path={names[1]}", "train.steps=2", "run.dir=fork n°1")
    assert lmexp("eval", "fork n°1", f"data.val_path={names[0]}", "--json").json["val/loss"] > 0
    assert "parameters" in lmexp("plan", *small, f"init_from={jobs[1]}").stdout
