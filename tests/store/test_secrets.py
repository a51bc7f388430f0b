import subprocess

from lmexp.store.secrets import redact


def test_only_secrets_are_hidden():
    config = {"api_key": "s", "hf_token": "s", "eos_token": "</s>", "pad_token_id": 3, "path": "a@b/c?.txt"}
    assert redact(config) == config | {"api_key": "REDACTED", "hf_token": "REDACTED"}
    assert redact(["x.token=s", "train.tokens=5"]) == ["x.token=REDACTED", "train.tokens=5"]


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
