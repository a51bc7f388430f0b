import itertools

import pytest
import torch

from lmexp.config import compose
from lmexp.contracts import Batch
from lmexp.run import Run
from lmexp.run.start import find_start
from lmexp.run.training import start_strategy
from tests.harness import read_checkpoint, read_metrics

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


def peak_allocated_bytes(overrides):
    """Of torch's allocator, from building the model to the end of the second step."""
    run = Run(compose(overrides))
    ids = torch.randint(256, (run.global_batch_size, run.seq_len))
    with torch.profiler.profile(profile_memory=True) as profile:
        strategy = start_strategy(run, find_start(run, None))
        for step in (1, 2):
            strategy.train_step(Batch(ids, ids, None, ids.numel()), step, 1.0)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@pytest.mark.full
@pytest.mark.parametrize(
    "overrides",
    [
        "optimizer=adamw train.batch_size=1 data.seq_len=16",  # mostly weights, gradients and optimizer state
        "optimizer=muon",  # mostly activations
        "optimizer=adamw train.micro_batch_size=4",
        "optimizer=adamw train.activation_checkpointing=true",
        "optimizer=adamw train.activation_checkpointing=selective",
        "optimizer=adamw precision=bf16_mixed",
        "optimizer=adamw model.vocab_size=8000",
    ],
)
def test_the_estimate_is_within_a_tenth_of_what_torch_allocates(lmexp, small, overrides):
    data = [each for each in small if each.startswith(("data=", "data.path="))]
    experiment = [*data, "hw=cpu", "precision=fp32", "train.batch_size=8", *overrides.split()]
    plan = lmexp("plan", *experiment, "--json").json
    while_stepping = plan["bytes_per_device"] - plan["memory"]["saving"]
    assert while_stepping == pytest.approx(peak_allocated_bytes(experiment), rel=0.1)


def test_a_plan_agrees_with_its_run(lmexp, small):
    experiment = [*small, "model.width=128", "optimizer=adamw", "parallel=ddp", "train.steps=2"]
    plan = lmexp("plan", *experiment, "--json").json
    assert not any(lmexp.folder.iterdir())
    lmexp(*experiment, "run.dir=run")
    last = read_metrics(lmexp.folder / "run")[-1]
    assert plan["passes"] == last["epoch"]
    # In a ring all-reduce, each of two ranks sends every fp32 gradient once.
    gradient_bytes = sum(weight.nbytes for weight in read_checkpoint(lmexp.folder / "run").values())
    assert plan["bytes_sent_per_step"] == last["sync/bytes"] / 2 == gradient_bytes
    on_disk = sum(path.stat().st_size for path in (lmexp.folder / "run").glob("checkpoints/step_2/*"))
    assert plan["checkpoint_bytes"] == pytest.approx(on_disk, rel=0.1)
    assert "memory per device" in lmexp("plan", *experiment).stdout


def test_what_other_code_prints_stays_out_of_the_json(lmexp, small):
    (lmexp.folder / "loud.py").write_text("from lmexp.models import MLP as Loud\nprint('imported')\n")
    done = lmexp("plan", *small, "--config-dir", ".", "model.mlp._target_=loud.Loud", "--json")
    assert done.json["parameters"] and "imported" in done.stderr


def test_a_plan_checks_like_a_run(lmexp, small):
    assert "does not divide" in lmexp("plan", *small, "hw.devices=3", status=2).stderr
    for missing in (["init_from=/nowhere"], ["eval=hellaswag", "eval.hellaswag.path=/nowhere"]):
        assert "/nowhere" in lmexp("plan", *small, *missing, status=2).stderr


def fitting_layouts(lmexp, model, parameters, devices, *sizes):
    """What --fit lists, which has to be in order, to fit, and to agree with `plan`."""
    job = [f"model={model}", "hw=cuda", f"hw.devices={devices}", "hw.memory_gb=80", "optimizer=adamw", *sizes]
    layouts = lmexp("plan", "--fit", *job, "--json").json["layouts"]
    assert [each["time"] for each in layouts] == sorted(each["time"] for each in layouts)
    assert all(16 * parameters / devices < each["bytes_per_device"] < 80e9 for each in layouts)
    for each in (layouts[0], layouts[-1]):
        report = lmexp("plan", *job, *each["overrides"], "--json").json
        assert (report["fits"], report["bytes_per_device"]) == (True, each["bytes_per_device"])
    return [each["overrides"] for each in layouts]


@pytest.mark.full
def test_fit_divides_a_mixtures_experts(lmexp):
    layouts = fitting_layouts(lmexp, "qwen3_30b_a3b", 30.53e9, 32, "data.seq_len=4096", "train.batch_size=128")
    assert any("parallel.ep" in " ".join(each) for each in layouts)


@pytest.mark.full
def test_fit_puts_first_what_torchtitan_runs_for_8b_on_a_node(lmexp):
    layouts = fitting_layouts(lmexp, "llama3_8b", 8.03e9, 8, "data.seq_len=8192", "train.batch_size=8")
    assert layouts[0] == ["parallel=fsdp", "train.micro_batch_size=1", "train.activation_checkpointing=selective"]
    assert not any("parallel.ep" in " ".join(each) for each in layouts)


@pytest.mark.full
def test_fit_shards_within_a_node_of_any_size(lmexp):
    report = lmexp("plan", "--fit", "--json", "hw=cuda", "hw.nodes=2", "hw.devices=2", "hw.memory_gb=40").json
    assert "parallel.replicate=2" in str(report)


def test_an_unread_plan_has_room_for_the_replies_and_advises_a_size_that_fits(lmexp):
    job = ["experiment=grpo", "model=llama3_1b", "data.path=some/prompts", "objective.max_new_tokens=4096", "hw=cuda"]
    job += ["hw.memory_gb=80", "--json"]
    chosen, large = (lmexp("plan", *job, *more).json for more in ([], ["train.micro_batch_size=32"]))
    assert chosen["seq_len"] > 4096 and chosen["fits"] and chosen["micro_batch_size"] < 16
    assert f"add train.micro_batch_size={chosen['micro_batch_size']}." in large["warnings"][-1]


def test_fit_says_what_it_lacks(lmexp):
    assert "hw.memory_gb=80" in lmexp("plan", "--fit", "hw=cpu", status=2).output
    small_devices = ["model=llama3_8b", "hw=cuda", "hw.devices=2", "hw.memory_gb=24"]
    assert "Use more devices" in lmexp("plan", "--fit", *small_devices, status=2).output


def test_the_passes_over_each_source_of_a_mix_follow_its_phases(lmexp):
    (lmexp.folder / "book.txt").write_text("a" * 160)  # ten rows, with the end token
    (lmexp.folder / "web.txt").write_text("b" * 16000)
    mix = ["data=mix", "data.seq_len=16", "train.batch_size=4", "train.tokens=2560", "model=toy"]
    for name in ("book", "web"):
        mix += [f"+data@data.sources.{name}=text", f"data.sources.{name}.path={name}.txt"]
        mix += [f"data.sources.{name}.val_fraction=0"]
    plan = lmexp("plan", *mix, "data.phases=[{until:10,weights:{web:1}}]", "--json").json
    assert (plan["steps"], plan["passes"]) == (40, 30 * 2 / 10)
    assert [each.partition(",")[0] for each in plan["warnings"]] == ["train.tokens=2560 reads book 6.0 times"]
