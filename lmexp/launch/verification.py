"""Launch what `lmexp verify` compares: a shrunk experiment in one process on the CPU, and under each case."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from lmexp.config import Config, apply_overrides
from lmexp.config.components import build_part
from lmexp.config.setup import Setup
from lmexp.contracts import Batch
from lmexp.data import collate
from lmexp.data.order import rows_of_step
from lmexp.errors import RunError, UserError
from lmexp.hardware.host import RankInfo
from lmexp.launch.jobs import local_setup, stay_on_one_thread, train
from lmexp.launch.session import Solo
from lmexp.parallel.spec import TrainSpec
from lmexp.run import Run
from lmexp.run.opening import Origin
from lmexp.run.start import find_start
from lmexp.store import RunFolder
from lmexp.verify.layouts import CONTROL, NOISE_FACTORS, Case, Report, compare
from lmexp.verify.shrinking import STEPS
from lmexp.verify.trace import trace

SGD = {"_target_": "lmexp.optim.SGD", "lr": 0.1}
TIMEOUT_MINUTES = 5  # for a rank of so small a run to wait for another


def prepared(config: Config, steps: int = 0) -> tuple[TrainSpec, list[Batch]]:
    """What a config trains, with its starting weights, and the batches of its first steps."""
    run = Run(config)
    rows = (rows_of_step(run.dataset.train, step + 1, run.batch_sizes, config["seed"]) for step in range(steps))
    batches = [collate(each, isolated=run.spec.isolated) for each in rows]
    return replace(run.spec, initial_weight=find_start(run, None).initial_weight), batches


def on_devices_of(real: Setup, info: RankInfo, shrunk: Config) -> Config:
    """Every layout then has the same processes, and saves while it trains."""
    hw = real.config["hw"] | {"timeout_minutes": min(real.hardware.timeout_minutes, TIMEOUT_MINUTES)}
    if info.whole_node:
        hw["devices"] = real.processes // info.processes
    return shrunk | {"hw": hw, "checkpoint": shrunk["checkpoint"] | {"every": STEPS // 2}}


def train_reference(shrunk: Config, folder: Path) -> RunFolder:
    return _train(_configs(shrunk, ["parallel=single"], folder), folder, alone=True)


def leaks_of(shrunk: Config) -> list[str]:
    """What the model's tokens can see, and must not. A part of the decoder has to keep documents apart on any data."""
    stay_on_one_thread()
    run = Run(apply_overrides(shrunk, ["parallel=single"]), processes=1)
    build = partial(build_part, run.config, "model", seq_len=run.seq_len)
    return list(trace([build], run.seq_len, run.dataset.isolated or run.model.reports_values, None).leaks)


def check(config: Config, case: Case, folder: Path, reference: RunFolder, launchers: Solo) -> Report:
    """Every launcher makes this call, and gets the same report.

    An optimizer may amplify rounding. A mismatch is put down to that if the control, which only rounds differently, is
    about as far from the reference, and if neither the case nor the control has a mismatch under SGD.
    """
    report = _compared(config, case, folder, reference, launchers)
    if report["status"] != "mismatch" or case.rounds_alike:
        return report
    control = launchers.on_leader(lambda: _control(reference.path))
    if "reason" in control or any(report[name] > most for name, most in case.allowing(control).tolerances.items()):
        return report
    plain = launchers.on_leader(lambda: _reference_under_sgd(reference.path))
    under_sgd = launchers.on_leader(lambda: _control(plain.path))
    if under_sgd["status"] == "ok":
        under_sgd = _compared(_with_sgd(config), case, folder.with_name(f"{folder.name}_sgd"), plain, launchers)
    noise = {"control": {name: control[name] for name in NOISE_FACTORS}, "under_sgd": under_sgd}
    return report | noise | {"status": "ok" if under_sgd["status"] == "ok" else "mismatch"}


@cache
def _control(reference: Path) -> Report:
    folder = RunFolder(reference)
    return _compared(folder.config, Case([CONTROL]), reference.with_name(f"{reference.name}_control"), folder, Solo())


@cache
def _reference_under_sgd(reference: Path) -> RunFolder:
    return train_reference(_with_sgd(RunFolder(reference).config), reference.with_name("sgd"))


def _with_sgd(config: Config) -> Config:
    train = config["train"] | {"param_groups": []}
    train["schedules"] = [each for each in train["schedules"] if not each["key"].startswith("optimizer.")]
    return config | {"train": train, "optimizer": SGD}


def _compared(config: Config, case: Case, folder: Path, reference: RunFolder, launchers: Solo) -> Report:
    if case.pointless:
        return {"status": "skipped", "reason": case.pointless}
    attempts, alone = _configs(config, case.attempts, folder), launchers.info.processes == 1
    notes: list[str] = []  # such as that a part ran whole, and so passes without being split

    def check_config() -> None:
        setup = local_setup(attempts[0], alone)
        if launchers.leads:
            (run := Run(setup.config, processes=setup.processes)).check()
            notes.extend(run.layout.notes)

    try:
        launchers.on_each(check_config)
    except UserError as refusal:
        return {"status": "skipped", "reason": str(refusal)}
    try:
        trained = _train(attempts, folder, alone)
        return launchers.on_leader(
            lambda: compare(case, trained, reference, prepared(reference.config)[0].initial_weight) | {"notes": notes}
        )
    except (UserError, RunError) as error:
        return {"status": "failed", "reason": str(error)}


def _configs(config: Config, attempts: list[str], folder: Path) -> list[Config]:
    config = config | {"run": config["run"] | {"dir": str(folder)}}
    return [apply_overrides(config, attempt.split()) for attempt in attempts]


def _train(attempts: list[Config], folder: Path, alone: bool) -> RunFolder:
    for attempt in attempts:
        outcome = train(attempt, Origin(), fresh_workers=True, alone=alone)
        if outcome["status"] in ("failed", "diverged"):
            raise RunError(f"The shrunk run {outcome['status']}. {outcome.get('error', '')}")
    return RunFolder(folder)
