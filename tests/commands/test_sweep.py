import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

from lmexp.launch.sweep import claim_devices
from tests.experiments import assert_identical, is_alive, read_result, wait_for_step, wait_until
from tests.launch import faults


def jobs(folder):
    return {path.name: path for path in sorted(folder.iterdir()) if path.is_dir() and not path.name.startswith(".")}


def resumes(run):
    return json.loads((run / "provenance.json").read_text())["resumes"]


@pytest.mark.full
def test_a_killed_sweep_is_repeated_and_each_job_equals_its_own_run(lmexp, small):
    experiment = [*small, "parallel=ddp", "train.steps=40", "checkpoint.every=4"]
    command = ["-m", *experiment, "optimizer.lr=0.01,0.02", "seed=0,1", "run.dir=sweep"]
    started = lmexp.start(*command)
    wait_for_step(lmexp.folder / "sweep" / "optimizer.lr=0.02,seed=0", 5)
    workers = psutil.Process(started.pid).children()
    started.process.kill()
    wait_until(lambda: not any(map(is_alive, workers)))
    output = lmexp(*command).output
    folders = jobs(lmexp.folder / "sweep")
    assert list(folders) == [f"optimizer.lr={lr},seed={seed}" for lr in (0.01, 0.02) for seed in range(2)]
    assert [len(resumes(run)) for run in folders.values()] == [0, 0, 1, 0]
    assert output.count("already finished") == 2
    for name, run in folders.items():
        lmexp(*experiment, *name.split(","), f"run.dir='{name}'")
        assert_identical(run, lmexp.folder / name)


def test_a_wider_grid_adds_only_its_new_points(lmexp, small):
    lmexp("-m", *small, "train.steps=1", "optimizer.lr=0.01,0.02", "run.dir=sweep")
    output = lmexp("-m", *small, "train.steps=1", "optimizer.lr=0.02", "seed=0,1", "run.dir=sweep").output
    assert list(jobs(lmexp.folder / "sweep")) == ["optimizer.lr=0.01", "optimizer.lr=0.02", "seed=1"]
    assert output.count("already finished") == 1


@pytest.mark.full
@pytest.mark.parametrize("grid", ["optimizer=sgd,admaw", "optimizer.lr=0.1,fast", "train.micro_batch_size=1,2,3"])
def test_one_bad_value_stops_the_sweep_before_it_starts(lmexp, small, grid):
    assert "No job has started" in lmexp("-m", *small, grid, status=2).stderr
    assert not any(lmexp.folder.iterdir())


@pytest.mark.full
@pytest.mark.parametrize(
    "grid", ["seed=range(1000000000)", "seed=range(200) model.layers=range(1,200)", "optimizer.lr=range(0,1,1e-12)"]
)
def test_a_grid_that_cannot_be_meant_is_refused_unlisted(lmexp, grid):
    assert "a grid may have 1 to 10,000" in lmexp("-m", *grid.split(), status=2).stderr


@pytest.mark.full
def test_any_value_makes_a_safe_folder_name(lmexp, small):
    lmexp("-m", *small, "train.steps=1", f"run.name='../up','{'é' * 200}','{'é' * 201}'", "run.dir=sweep")
    assert [path.name for path in lmexp.folder.iterdir()] == ["sweep"]
    assert len(jobs(lmexp.folder / "sweep")) == 3


@pytest.mark.full
def test_failed_and_diverged_jobs_are_recorded_and_the_others_go_on(lmexp, small):
    grid = ["optimizer=sgd", "train.clip_norm=null", "optimizer.lr=1e12,0.1", "parallel=ddp,single"]
    done = lmexp("-m", *faults.overrides(small), *grid, "run.dir=sweep", env={"FAULT": "step20:1:raise"}, status=1)
    statuses = [read_result(run)["status"] for run in jobs(lmexp.folder / "sweep").values()]
    assert statuses == ["failed", "finished", "diverged", "diverged"]
    assert "3 of 4 jobs did not finish" in done.stderr


@pytest.mark.full
@pytest.mark.parametrize(("launcher", "running"), [([], 1), (["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], 2)])
def test_ctrl_c_saves_and_stops_the_whole_sweep(lmexp, small, launcher, running):
    started = lmexp.start("-m", *small, *launcher, "train.steps=1e6", "seed=0,1,2", "run.dir=sweep")
    for seed in range(running):
        wait_for_step(lmexp.folder / "sweep" / f"seed={seed}", 1)
    os.kill(started.pid, signal.SIGINT)
    started.wait(143)
    assert [read_result(run)["status"] for run in jobs(lmexp.folder / "sweep").values()] == ["stopped"] * running


@pytest.mark.full
def test_optuna_gets_each_jobs_metric(lmexp, small):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "optimizer.lr=tag(log,interval(0.001,0.1))"]
    lmexp("-m", *small, "train.steps=2", *search, "run.dir=sweep")
    best = yaml.safe_load((lmexp.folder / "sweep" / "optimization_results.yaml").read_text())
    scores = [read_result(run)["metrics"]["val/loss"] for run in jobs(lmexp.folder / "sweep").values()]
    assert len(scores) == 3 and best["best_value"] == min(scores)


@pytest.mark.full
def test_a_search_takes_its_direction_from_the_metric(lmexp, small):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "optimizer.lr=interval(0.001,0.1)"]
    lmexp("-m", *small, "train.steps=1", *search, f"run.metric={(metric := 'perf/tokens_per_second')}", "run.dir=sweep")
    best = yaml.safe_load((lmexp.folder / "sweep" / "optimization_results.yaml").read_text())
    scores = [read_result(run)["metrics"][metric] for run in jobs(lmexp.folder / "sweep").values()]
    assert best["best_value"] == max(scores) > min(scores)


@pytest.mark.full
def test_jobs_that_are_scored_otherwise_have_no_best(lmexp, small):
    command = ["-m", *small, "train.steps=1", "eval.loss.limit=1,2", "run.dir=sweep"]
    assert "differ in eval.loss.limit" in lmexp(*command, "hydra/sweeper=optuna", status=2).stderr
    assert "differ in eval.loss.limit" in lmexp("ladder", "eval.loss.limit=1,2", status=2).stderr
    done = lmexp(*command)
    assert "differ in eval.loss.limit" in done.stdout and "best" not in done.stdout.rpartition("Job 2")[2].split()


@pytest.mark.full
def test_submitit_is_given_no_secret_to_store(lmexp, small):
    refused = lmexp("-m", *small, "hydra/launcher=submitit_local", f"run.name=hf_{'aB3' * 12}", status=2)
    assert "run.name is a secret" in refused.stderr


@pytest.mark.full
def test_a_misspelt_metric_does_not_leave_a_search_blind(lmexp, small):
    assert "Did you mean val/loss" in lmexp("-m", *small, "train.steps=1", "run.metric=val_loss", status=2).stderr


@pytest.mark.full
def test_submitit_requeues_a_preempted_job_into_its_folder(lmexp, small):
    experiment = [*small, "parallel=ddp", "train.steps=150"]
    slurm = ["hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2"]
    started = lmexp.start("-m", *experiment, *slurm, "run.dir=sweep")
    run = lmexp.folder / "sweep" / "job"
    wait_for_step(run, 2)
    for process in psutil.Process(started.pid).children(recursive=True):
        if "submitit.core._submit" in process.cmdline():
            process.send_signal(signal.SIGUSR2)
    started.wait()
    (resume,) = resumes(run)
    assert resume["step"] >= 2
    lmexp(*experiment, "run.dir=alone")
    assert_identical(run, lmexp.folder / "alone")


@pytest.mark.full
def test_jobs_side_by_side_never_share_a_device(tmp_path):
    def claim(count):
        with claim_devices(tmp_path, [4, 5, 6], count) as devices:
            return devices

    with ThreadPoolExecutor() as pool:
        with claim_devices(tmp_path, [4, 5, 6], 2) as first:
            assert (first, pool.submit(claim, 1).result()) == ([4, 5], [6])
            waiting = pool.submit(claim, 2)
            with pytest.raises(TimeoutError):
                waiting.result(timeout=0.3)
        assert waiting.result() == [4, 5]


@pytest.mark.full
def test_every_config_dir_counts(lmexp, small):
    for folder, group, text in (("a", "optimizer", "sgd"), ("b's", "schedule", "constant")):
        (lmexp.folder / folder / group).mkdir(parents=True)
        (lmexp.folder / folder / group / "mine.yaml").write_text(f"defaults: [{text}, _self_]")
    own = ["--config-dir", "a", "optimizer=mine", "schedule=mine", "--config-dir", "b's"]
    assert "SGD" in lmexp("-m", *small, *own, "train.steps=1").stdout
