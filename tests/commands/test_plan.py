import pytest

from tests.harness import read_metrics

PARAMETERS = {
    "llama_470m": 468_239_360,
    "llama_7b": 6_738_415_616,
    "llama_13b": 13_015_864_320,
    "llama_30b": 32_528_943_616,
    "llama_65b": 65_285_660_672,
    "gpt2_124m": 124_439_808,
}


@pytest.mark.parametrize("model", PARAMETERS)
def test_parameter_counts_need_no_network(lmexp, model):
    plan = lmexp("plan", f"model={model}", "data=c4", "--json", env={"HF_HUB_OFFLINE": "1"}).json
    assert plan["parameters"] == PARAMETERS[model]


def test_a_cluster_is_sized_without_its_hardware(lmexp):
    cluster = ["hw=gaudi", "hw.nodes=8", "hw.devices=8", "parallel=fsdp", "train.batch_size=128"]
    plan = lmexp("plan", "model=llama_65b", "data=c4", "data.seq_len=2048", "optimizer=adamw", *cluster, "--json").json
    assert plan["tokens_per_step"] == 128 * 2048
    assert plan["memory"]["optimizer"] == PARAMETERS["llama_65b"] * 8 / 64
    assert plan["checkpoint_bytes"] == PARAMETERS["llama_65b"] * 12
    assert plan["bytes_per_device"] == sum(plan["memory"].values())


def test_a_plan_agrees_with_its_run(lmexp, small):
    experiment = [*small, "model.width=128", "optimizer=adamw", "parallel=ddp", "train.steps=2"]
    plan = lmexp("plan", *experiment, "--json").json
    assert not any(lmexp.folder.iterdir())
    lmexp(*experiment, "run.dir=run")
    last = read_metrics(lmexp.folder / "run")[-1]
    assert (plan["passes"], 2 * plan["bytes_sent_per_step"]) == (last["epoch"], last["sync/bytes"])
    on_disk = sum(path.stat().st_size for path in (lmexp.folder / "run").glob("checkpoints/step_2/*"))
    assert plan["checkpoint_bytes"] == pytest.approx(on_disk, rel=0.1)
    assert "memory per device" in lmexp("plan", *experiment).stdout


def test_a_plan_checks_like_a_run(lmexp, small):
    assert "does not divide" in lmexp("plan", *small, "hw.devices=3", status=2).stderr
    for missing in (["init_from=/nowhere"], ["eval=hellaswag", "eval.hellaswag.path=/nowhere"]):
        assert "/nowhere" in lmexp("plan", *small, *missing, status=2).stderr
