"""The gallery's ideas train, validate and sample under every layout as they do in one process."""

import functools

import pytest

from tests.experiments import SGD, assert_close
from tests.harness import Command, read_metrics
from tests.ideas.helpers import IDEAS

pytestmark = pytest.mark.full

SAMPLES = ["monitor=samples", "monitor.samples.max_tokens=5", "monitor.samples.temperature=0"]
COMMON = [*SGD, *SAMPLES, "monitor.samples.prompts=[the quick b,a,the q]", "model.layers=4", "model.init_std=0.1"]


def parts(**names):
    return [f"model.{key}._target_=tests.ideas.combined.{name}" for key, name in names.items()]


SLICEABLE = parts(embedding="Embedding", attention="sliceable", mlp="FarMLP", head="CarryHead")
EXPERIMENTS = {
    "skips": [*SLICEABLE, *parts(block="Block"), "model.logit_cap=2", "objective=multi_token"],
    "loop": [
        *("experiment=hyper_connections", "model.layer_order=[0,1,2,2,1,3]", "objective=multi_token"),
        "train.param_groups=[]",  # so that SGD trains the connections too
        *parts(attention="recurrent"),
    ],
    "diffusion": ["experiment=masked_diffusion", *SLICEABLE, "data.isolate_documents=false"],
}
LAYOUTS = {
    "recomputed": "train.activation_checkpointing=true",
    "compiled": "train.compile=true hw._target_=tests.ideas.combined.TracingCpu",
    "ddp": "parallel=ddp",
    "fsdp": "parallel=fsdp",
    "tp": "parallel=tp",
    "sequence": "parallel=tp parallel.sequence_parallel=true",
    "cp": "parallel.cp=2",
    "pipeline": "parallel=pipeline parallel.stages=[3,1]",
    "deepspeed_pipeline": "parallel=deepspeed_pipeline parallel.stages=[1,3]",
    "zero3": "parallel=deepspeed parallel.zero_stage=3",
}
CASES = [
    *("skips+tp+cp", "skips+fsdp+compiled+recomputed", "skips+deepspeed_pipeline", "skips+zero3+recomputed"),
    *("loop+fsdp+recomputed", "loop+tp", "loop+pipeline+recomputed", "loop+zero3"),
    *("diffusion+pipeline", "diffusion+fsdp", "diffusion+sequence", "diffusion+ddp+cp"),
]


@pytest.fixture(scope="module")
def command_of(small):
    return lambda name: ["--config-dir", IDEAS, *small, *COMMON, "train.steps=3", *EXPERIMENTS[name]]


@pytest.fixture(scope="module")
def one_process(tmp_path_factory, command_of):
    @functools.cache
    def run(name):
        lmexp = Command(tmp_path_factory.mktemp(name))
        lmexp(*command_of(name), "run.dir=run")
        return lmexp.folder / "run"

    return run


def overrides_of(*layouts):
    """Always with accumulation."""
    return [*" ".join(LAYOUTS[each] for each in layouts).split(), "train.micro_batch_size=2"]


def assert_same_run(run, reference):
    assert_close(run, reference, 1e-5)
    for key in ("train/after_next", "val/elbo"):
        assert read_metrics(run, key) == pytest.approx(read_metrics(reference, key), rel=1e-5)
    for key in ("samples/0", "samples/1", "samples/2"):
        assert read_metrics(run, key)[-1] == read_metrics(reference, key)[-1]


@pytest.mark.parametrize("case", CASES)
def test_a_layout_equals_one_process(lmexp, command_of, one_process, case):
    name, *layouts = case.split("+")
    lmexp(*command_of(name), *overrides_of(*layouts), "run.dir=run")
    assert_same_run(lmexp.folder / "run", one_process(name))


@pytest.mark.parametrize(
    ("name", "first", "then"), [("skips", "pipeline", "ddp"), ("diffusion", "zero3", "recomputed")]
)
def test_a_run_resumes_under_another_layout(lmexp, command_of, one_process, name, first, then):
    lmexp(*command_of(name), *overrides_of(first), "train.stop_at=2", "run.dir=run")
    lmexp("resume", "run", "parallel=auto", *overrides_of(then))
    assert_close(lmexp.folder / "run", one_process(name), 1e-5)


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_an_export_generates_from_its_own_code_as_the_run_does(lmexp, command_of, one_process, name):
    lmexp("export", one_process(name), "out")
    assert (lmexp.folder / "out" / "code" / "latent_attention.py").exists()
    options = ["--prompt", "the q", "--max-tokens", 5, "--temperature", 0, "--seed", 2]
    exported = lmexp("generate", "out", "--config-dir", "out/code", *options).stdout
    assert exported == lmexp("generate", one_process(name), *options).stdout
    assert exported.strip() == read_metrics(one_process(name), "samples/2")[-1].strip()
    if name == "diffusion":  # which only its objective can score
        data = [each for each in command_of(name)[2:] if each.startswith("data")]
        scored = lmexp("eval", "out", "--config-dir", "out/code", *data, "--json")
        assert scored.json["val/elbo"] == pytest.approx(read_metrics(one_process(name), "val/elbo")[-1])
