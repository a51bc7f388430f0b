import json
import subprocess
from pathlib import Path

import pytest
import yaml

import lmexp as api
from lmexp.errors import UserError
from lmexp.store.secrets import is_hidden, lines_with_secrets, redact, redact_config
from lmexp.weights import own_code
from tests.experiments import assert_identical
from tests.harness import read_metrics

RANDOM = "aB3" * 14
ISSUED = [
    *(prefix + RANDOM for prefix in ("hf_", "wandb_v1_", "sk-", "sk-proj-", "sk-ant-api03-", "ghp_", "github_pat_")),
    "AKIA" + "A1" * 8,
    "-----BEGIN RSA PRIVATE " + f"KEY-----\\n{RANDOM}\\n-----END RSA PRIVATE KEY-----",
    "Bearer " + RANDOM,
    "https://hooks.slack.com/services/T0/B0/" + RANDOM,
    "postgres://me:" + "hunter2@db/{table}",
    "https://example.org/{split}.json?X-Amz-Signature=" + RANDOM,
]
PASSWORD = "hunter" + "2"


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


@pytest.mark.parametrize("secret", ISSUED, ids=lambda secret: secret[:9])
def test_an_issued_secret_is_found_under_any_name(secret):
    assert lines_with_secrets(f"import os\nvalue = '{secret}'\n# {secret}".encode()) == [2, 3]
    stored = redact_config({"value": secret})
    assert secret not in stored["value"] and is_hidden("", stored)


@pytest.mark.parametrize(
    "override",
    [
        "a.password='a=b SECRET'",
        "--variant='a.api_key=SECRET b=1'",
        "a={user:me,password:SECRET}",
        "a.openai_key=SECRET",
    ],
)
def test_a_command_line_loses_its_secrets(override):
    assert PASSWORD not in redact(override.replace("SECRET", PASSWORD))


@pytest.mark.parametrize(
    "line",
    [
        "DB_PASSWORD = ...",
        "# password = ...",
        "self.api_key: str = ...",
        "user, password = 'me', ...",
        "connect(password=...)",
        "def connect(user, *, password: str = ...): pass",
        "headers = {'X-Api-Key': ...}",
        "os.environ['WANDB_API_KEY'] = HEX",
        "key = os.environ.get('HF_TOKEN', HEX)",
        "api_key = os.getenv('A') or HEX",
        "wandb.login(key=HEX)",
        "TOKEN = HEX",
        "aws_secret_access_key = HEX",
    ],
)
def test_a_secret_in_code_is_known_by_its_name(line):
    assert lines_with_secrets(line.replace("...", repr(PASSWORD)).replace("HEX", repr("3f" * 20)).encode()) == [1]


HONEST = """
pad_token, eos_token, token = "<pad>", "</s>", "hello"
pause_token = "reserved_special_token_0"
api_key = os.environ["OPENAI_API_KEY"]
token = os.environ.get("HF_TOKEN", "")
client = OpenAI(base_url="http://localhost:8000/v1", api_key="EMPTY")
API_KEY = "your-key-here"  # such as hf_xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx, or sk-...
revision = sha256 = cache_key = "93efa2f097d58c2a74874c7e644dbc9b0cee75a2"
secret = "apple"
password = "The password is {}."
url = f"https://{user}:{password}@example.org/a?split=train&token={token}"
headers = {"Authorization": f"Bearer {token}"}
names = {"task-specific-attention-heads-ablation": "sk-learn-compatible-estimator-wrapper"}
"""


def test_honest_code_has_no_secret():
    assert lines_with_secrets(HONEST.encode()) == []


MLP = """
import torch
import own_keys

class Plain(torch.nn.Linear):
    def __init__(self, config):
        super().__init__(config.width, config.width, bias=False)
"""


@pytest.mark.full
def test_code_with_a_secret_is_neither_kept_nor_exported(lmexp, small, monkeypatch):
    monkeypatch.chdir(lmexp.folder)
    Path("own").mkdir()
    Path("own/own_mlp.py").write_text(MLP)
    Path("own/own_keys.py").write_text(f"import os\nHUB = '{ISSUED[0]}'")
    command = [*small, "model.mlp._target_=own_mlp.Plain", "train.steps=2", "train.stop_at=1", "run.dir=run"]
    with pytest.raises(UserError, match=r"own/own_keys\.py:2") as refusal:
        api.train(*command, config_dir="own")
    assert RANDOM not in str(refusal.value) and not Path("run").exists()

    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(own_code, "refuse_secrets", lambda *_: None)
        api.train(*command, config_dir="own")
    Path("own/own_keys.py").write_text("import os\nHUB = os.environ.get('HF_TOKEN')")
    assert api.resume("run").status == "finished"
    with pytest.raises(UserError, match=r"own_keys\.py:2"):
        api.fork("run", "train.steps=3")
    refused = lmexp("export", "run", "out", status=2)
    assert "own_keys.py:2" in refused.stderr and RANDOM not in refused.output and not Path("out").exists()
    lmexp("export", "run", "out", "--config-dir", "own")
    assert RANDOM.encode() not in contents_of(Path("out"))


def contents_of(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


KEYED = """
class Keyed:
    def __init__(self, api_key: str, pause_token: str):
        assert (api_key, pause_token) == ("hunter2", "<pause>")

    def __call__(self, step):
        return 1.0
"""


@pytest.mark.full
def test_a_secret_reaches_the_workers_and_a_resume_asks_for_it(lmexp, small):
    (lmexp.folder / "own" / "schedule").mkdir(parents=True)
    (lmexp.folder / "own" / "keyed.py").write_text(KEYED)
    schedule = {"_target_": "keyed.Keyed", "api_key": "hunter2", "pause_token": "<pause>"}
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


@pytest.mark.full
def test_no_secret_reaches_the_run_folder(lmexp, small):
    def git(*arguments):
        subprocess.run(
            ["git", "-c", "user.name=t", "-c", "user.email=t@example.org", *arguments], cwd=lmexp.folder, check=True
        )

    notes, used = lmexp.folder / "notes.txt", lmexp.folder / "flat.py"
    notes.touch()
    used.write_text("def flat():\n    # removed\n    return lambda step: 1.0\n")
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "start")
    notes.write_text("unrelated")
    used.write_text("def flat():\n    return lambda step: 0.5\n")
    name = f"run.name='https://me:{PASSWORD}@example.org/a?X-Signature={PASSWORD}'"
    own = ["--config-dir", ".", "~schedule", "schedule._target_=flat.flat", "train.steps=2", "train.stop_at=1"]
    lmexp("-m", *small, *own, name, "run.dir=sweep", env={"HF_TOKEN": PASSWORD})
    file = lmexp.folder / "sweep/job/provenance.json"
    provenance = json.loads(file.read_text())
    assert "+    return lambda step: 0.5" in provenance["git"]["diff"]
    assert not any(each.encode() in contents_of(file.parents[1]) for each in (PASSWORD, "unrelated", "# removed"))

    whole = subprocess.check_output(["git", "diff"], cwd=lmexp.folder, text=True)  # as earlier releases stored it
    file.write_text(json.dumps(provenance | {"git": provenance["git"] | {"diff": whole}}))
    lmexp("resume", file.parent)
    assert "+    return lambda step: 0.5" in json.loads(file.read_text())["git"]["diff"]
    assert not any(each in file.read_text() for each in ("unrelated", "# removed"))
