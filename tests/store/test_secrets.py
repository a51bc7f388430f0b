import subprocess

import pytest
import yaml

from lmexp.store.secrets import is_hidden, redact, redact_config
from tests.experiments import assert_identical
from tests.harness import read_metrics


def test_only_secrets_are_hidden():
    config = {"api_key": "s", "hf_token": "s", "eos_token": "</s>", "pad_token_id": 3, "path": "a@b/c?.txt"}
    assert redact(config) == config | {"api_key": "REDACTED", "hf_token": "REDACTED"}
    assert redact(["x.token=s", "train.tokens=5"]) == ["x.token=REDACTED", "train.tokens=5"]


@pytest.mark.parametrize(
    "setting",
    [
        {"pause_token": "<pause>"},
        {"think_token": "think"},
        {"token": "[SEP]"},
        {"template": "{% set think_token='<think>' %}Say password='x' at https://example.org/?a=1"},
        {"path": "/data/max_token=512/secret=no/a.txt"},
        {"path": "/data/hf_a_rather_long_name_for_a_folder_of_text"},
        {"name": "max_token=512"},
        {"mask": "REDACTED"},
    ],
)
def test_what_an_experiment_needs_is_stored_as_it_is(setting):
    assert redact_config(setting) == setting and not is_hidden("", setting)


@pytest.mark.parametrize(
    "setting",
    [
        {"judge_token": "hunter2hunter2hunter2"},
        {"auth_token": "hunter2"},
        {"headers": {"X-Api-Key": "hunter2"}},
        {"urls": ["https://me:hunter2@example.org/a"]},
        {"database": "host=db password=hunter2 port=1"},
        {"database": "host=db;password=hunter2"},
        {"auth": "hf_Ahunter2" + "x" * 30},
    ],
)
def test_a_secret_is_hidden_and_known_to_be(setting):
    stored = redact_config(setting)
    assert "hunter2" not in str(stored) and is_hidden("", stored)


class Keyed:
    def __init__(self, api_key: str, pause_token: str):
        assert (api_key, pause_token) == ("hunter2", "<pause>")

    def __call__(self, step):
        return 1.0


def test_a_secret_reaches_the_workers_and_a_resume_asks_for_it(lmexp, small):
    (lmexp.folder / "own" / "schedule").mkdir(parents=True)
    schedule = {"_target_": f"{__name__}.Keyed", "api_key": "hunter2", "pause_token": "<pause>"}
    (lmexp.folder / "own" / "schedule" / "keyed.yaml").write_text(yaml.dump(schedule))
    command = [*small, "--config-dir", "own", "schedule=keyed", "train.steps=2", "parallel=ddp"]
    lmexp(*command, "run.dir=whole")
    lmexp(*command, "run.dir=run", "train.stop_at=1")
    assert "'schedule.api_key=${oc.env:NAME}'" in lmexp("resume", "run", status=2).stderr
    assert read_metrics(lmexp.folder / "run", "step") == [1]
    lmexp("resume", "run", "schedule.api_key=${oc.env:KEY}", env={"KEY": "hunter2"})
    assert_identical(lmexp.folder / "run", lmexp.folder / "whole")
    lmexp("export", "run", "out")  # which builds no schedule
    assert not any(b"hunter2" in path.read_bytes() for path in (lmexp.folder / "run").glob("*.*"))


def test_no_secret_reaches_the_run_folder(lmexp, small):
    def git(*arguments):
        subprocess.run(
            ["git", "-c", "user.name=t", "-c", "user.email=t@example.org", *arguments], cwd=lmexp.folder, check=True
        )

    notes = lmexp.folder / "notes.py"
    notes.touch()
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "start")
    notes.write_text('API_KEY = "hunter2"\nsource = "https://me:hunter2@example.org/data"\n')
    name = "run.name='https://me:hunter2@example.org/a?X-Signature=hunter2'"
    lmexp("-m", *small, "train.steps=1", name, "run.dir=sweep", env={"HF_TOKEN": "hunter2"})
    stored = b"".join(path.read_bytes() for path in (lmexp.folder / "sweep").rglob("*") if path.is_file())
    assert b"example.org/data" in stored, "the diff is recorded"
    assert b"hunter2" not in stored
