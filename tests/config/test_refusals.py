"""A bad config exits 2 with its cause and fix, before anything is written."""

import pytest

REFUSALS = {
    "train.stpes=5": "Did you mean train.steps",
    "+train.stpes=5": "Did you mean train.steps",
    "+sede=1": "Did you mean seed",
    "modle=tiny": "Did you mean model",
    "+model.widht=64": "Did you mean model.width",
    "+optimizer.adamw.rate=1": "optimizer.adamw.rate",
    "model=hf": "model.name is required",
    "model=tniy": "Did you mean tiny",
    "eval=helaswag": "Did you mean hellaswag",
    "eval.piqa.limit=5": "eval=piqa",
    "train.steps=ten": "train.steps='ten'",
    "train.steps=2.5": "integer",
    "train.steps=true": "not a switch",
    "train.batch_size=0": "greater than 0",
    "optimizer.lr=fast": "optimizer.lr='fast'",
    "optimizer._target_=torch.optim.Nope": "Cannot import optimizer._target_",
    "seed=1,2": "add -m",
    "train.steps=5 train.epochs=1": "give only one",
    "schedule.warmup_steps=5 schedule.warmup_fraction=0.1": "give only one",
    "train.micro_batch_size=3": "[1, 2, 4, 8]",
    "parallel=ddp hw.devices=3": "train.batch_size=9",
    "parallel=single hw.devices=2": "hw.devices=1",
    "parallel=hsdp hw.devices=3": "multiple of 2",
    "parallel=pipeline parallel.stages=[1,1]": "adds up to 3",
    "parallel=pipeline train.micro_batch_size=8": "parallel.schedule=gpipe",
    "parallel=tp parallel.tp=4": "kv_heads",
    "parallel=ddp parallel.offload=true": "parallel=fsdp",
    "parallel=fsdp parallel.param_dtype=bf16": "precision=",
    "parallel=deepspeed sync=diloco": "sync=none",
    "optimizer=adamw_bf16_sr": "precision=bf16",
    "hydra.run.dir=a": "set run.dir",
    "--config-path mine": "--config-dir",
    "run=null": "`run` must hold keys",
    "hw.nodes=2": "hw.master_addr",
    "hw=gaudi": "habana_frameworks",
    "data.path=missing.txt": "missing.txt",
    "data.path=empty.txt": "empty.txt",
    "model.vocab_size=100": "model.vocab_size=257",
    "init_from=empty.txt": "empty.txt",
    "run.dir=.": "empty.txt",
}


@pytest.mark.parametrize(
    "overrides", [pytest.param(each, marks=[pytest.mark.full] * ("deepspeed" in each)) for each in REFUSALS]
)
def test_refusal(lmexp, small, overrides):
    (lmexp.folder / "empty.txt").touch()
    done = lmexp(*small, *overrides.split(), status=2)
    assert REFUSALS[overrides] in done.stderr
    assert "Traceback" not in done.output
    assert [path.name for path in lmexp.folder.iterdir()] == ["empty.txt"]


def test_a_key_that_other_options_require_names_them(lmexp):
    assert "It belongs to data=chat, data=preference" in lmexp("data.path=mine.txt", status=2).stderr


def test_a_misspelt_command_is_named(lmexp):
    assert "Did you mean resume" in lmexp("resmue", "runs/a", status=2).stderr


def test_an_option_that_would_be_shadowed_is_refused(lmexp):
    (lmexp.folder / "mine" / "model").mkdir(parents=True)
    (lmexp.folder / "mine" / "model" / "tiny.yaml").write_text("width: 8")
    assert "rename the file" in lmexp("--config-dir", "mine", status=2).stderr


def test_a_missing_value_is_named_by_its_whole_key(lmexp):
    assert "data.path is required: set data.path=" in lmexp("data", "data=text", status=2).stderr
