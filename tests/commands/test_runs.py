from tests.experiments import read_result, wait_for_step


def test_it_lists_each_run_with_what_tells_it_from_the_others(lmexp, small):
    lmexp(*small, "train.steps=2", "run.dir=runs/done")
    lmexp(*small, "train.steps=2", "train.stop_at=1", "optimizer.lr=0.5", "seed=3", "run.dir=runs/more/paused")
    going = lmexp.start(*small, "train.steps=100000", "run.dir=runs/long")
    wait_for_step(lmexp.folder / "runs/long", 1)
    done, paused, long = lmexp("runs", "--json").json["runs"]
    going.process.kill()
    going.wait(status=None)

    assert [run["status"] for run in (done, paused, long)] == ["finished", "stopped", "running"]
    assert (done["path"], done["step"], paused["step"]) == (str(lmexp.folder / "runs/done"), 2, 1)
    assert (done["metric"], done["value"]) == ("val/loss", read_result(done["path"])["metrics"]["val/loss"])
    assert (paused["metric"], paused["differs"]) == ("train/loss", {"optimizer.lr": 0.5, "train.steps": 2, "seed": 3})
    assert "runs/long crashed" in lmexp("runs", "runs").output
    assert "holds no run" in lmexp("runs", "runs/done/tokenizer", status=2).stderr


def test_the_oldest_is_first_in_any_time_zone(lmexp, small):
    for name, zone in (("b", "EAST-12"), ("a", "WEST+12")):
        lmexp.spawn(*small, "train.steps=1", f"run.dir=runs/{name}", env={"TZ": zone}).wait()
    assert [run["path"][-1] for run in lmexp("runs", "--json").json["runs"]] == ["b", "a"]
