"""The real command on real text."""

import shutil

import pytest
import torch

from lmexp.config import compose
from lmexp.contracts import Cursor, Share
from lmexp.data import batches
from lmexp.models import materialise, starting_weights
from lmexp.run import Run
from tests.harness import read_checkpoint, read_metrics
from tests.sync.simulation import SimulatedDiLoCo, SimulatedSparta, mean

pytestmark = pytest.mark.full

STEPS, LR = 10, 0.3
SETTINGS = {"diloco": ["sync.diloco.every=3"], "sparta": ["sync.sparta.p=0.34", "sync.sparta.delay=2"]}
PIPELINES = ["parallel=pipeline", "parallel.stages=[1,2]", "sync.replicas=2"]
FSDP_GROUPS = ["parallel=fsdp", "sync.replicas=2"]


@pytest.fixture
def experiment(real_data):
    data = ["data=text", f"data.path={real_data}/text/tinyshakespeare.txt", "data.seq_len=16"]
    model = ["model.width=32", "model.layers=3", "model.heads=2", "model.tie_embeddings=true"]
    update = ["optimizer=sgd", f"optimizer.lr={LR}", "schedule=constant", "train.clip_norm=null"]
    rest = [f"train.steps={STEPS}", "train.batch_size=8", "eval.loss.limit=4", "run.sample_tokens=0"]
    return [*data, *model, *update, *rest, "precision=fp32", "hw=cpu"]


def synced(*methods):
    return [f"sync=[{','.join(methods)}]", *(setting for method in methods for setting in SETTINGS[method])]


def simulate(experiment, names):
    """The weights of two replicas that train in this process."""
    runs = [Run(compose(experiment)) for _ in range(2)]
    models = [materialise(run.model, starting_weights(run.model, seed=0)) for run in runs]
    weights = [{name: weight.detach() for name, weight in model.named_parameters()} for model in models]
    methods = [SimulatedSparta(weights, STEPS, seed=0, p=0.34, delay=2)] * ("sparta" in names)
    methods += [SimulatedDiLoCo(weights, every=3)] * ("diloco" in names)
    rows = batches(runs[0].dataset, Cursor(), batch_size=8, share=Share(), seed=0)
    for step in range(1, STEPS + 1):
        batch, _ = next(rows)
        for replica, model in enumerate(models):
            logits, targets = model(batch.input_ids[replica::2]), batch.targets[replica::2]
            torch.nn.functional.cross_entropy(logits.mT, targets).backward()
            torch.optim.SGD(model.parameters(), LR).step()
            model.zero_grad()
        for method in methods:
            method.after_step(step)
    rows.close()
    return weights


@pytest.mark.parametrize(
    ("methods", "layout"),
    [
        (["diloco"], PIPELINES),
        (["sparta"], PIPELINES),
        (["diloco", "sparta"], FSDP_GROUPS),
        (["sparta", "diloco"], ["parallel=tp", "sync.replicas=2"]),
    ],
)
def test_replicas_equal_the_simulation(lmexp, tmp_path, experiment, methods, layout):
    lmexp(*experiment, *synced(*methods), *layout, "run.dir=run")
    expected = simulate(experiment, methods)
    average = {name: mean(expected, name) for name in expected[0]}
    torch.testing.assert_close(read_checkpoint(tmp_path / "run"), average, atol=1e-5, rtol=1e-5)
    for replica, weights in enumerate(expected):
        own = read_checkpoint(tmp_path / "run", f"replica_{replica}/model/")
        torch.testing.assert_close(own, weights, atol=1e-5, rtol=1e-5)


def test_averaging_everything_at_every_step_is_ddp(lmexp, tmp_path, experiment):
    averaging = ["sync.diloco.every=1", "sync.diloco.outer.lr=1", "sync.diloco.outer.momentum=0"]
    lmexp(*experiment, "parallel=ddp", "run.dir=ddp")
    lmexp(*experiment, "sync=diloco", *averaging, "run.dir=diloco")
    lmexp(*experiment, "sync=sparta", "sync.sparta.p=1", "run.dir=sparta")
    for run in (tmp_path / "diloco", tmp_path / "sparta"):
        torch.testing.assert_close(read_checkpoint(run), read_checkpoint(tmp_path / "ddp"), atol=1e-5, rtol=1e-5)
        for metric in ("train/loss", "val/loss", "sync/bytes"):
            assert read_metrics(run, metric) == pytest.approx(read_metrics(tmp_path / "ddp", metric), rel=1e-5)


def test_a_stop_with_exchanges_in_flight_resumes(lmexp, tmp_path, experiment):
    both = [*experiment, *synced("diloco", "sparta"), "optimizer=adamw", "optimizer.lr=0.003"]
    lmexp(*both, "run.dir=whole")
    lmexp(*both, "run.dir=parts", "train.stop_at=4", "eval.loss.every=2")  # evaluating must leave no trace
    assert any(name.startswith("mean/") for name in read_checkpoint(tmp_path / "parts", "replica_1/sync/sparta/"))
    shutil.copytree(tmp_path / "parts", tmp_path / "moved")
    lmexp("resume", "parts")
    lmexp("resume", "moved", "parallel=pipeline")

    whole, parts, moved = (read_checkpoint(tmp_path / run, "replica_") for run in ("whole", "parts", "moved"))
    torch.testing.assert_close(parts, whole, atol=0, rtol=0)
    torch.testing.assert_close(moved, whole, atol=1e-4, rtol=1e-4)
    assert read_metrics(tmp_path / "parts")[-1] == read_metrics(tmp_path / "whole")[-1]
    assert read_metrics(tmp_path / "whole", "sync/drift")[-1] > 0
