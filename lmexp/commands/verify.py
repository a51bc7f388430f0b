"""Shrink your experiment, and show that each layout, and a resume, train the same model."""

import argparse
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from lmexp.commands.common import add_json, add_overrides, parser, print_json
from lmexp.config import Config, compose
from lmexp.config.setup import Setup
from lmexp.console import counted, redirected, say
from lmexp.errors import RunError, UserError
from lmexp.hardware.host import RankInfo
from lmexp.launch.jobs import local_setup
from lmexp.launch.session import Solo, is_leader, meet, session
from lmexp.launch.verification import check, leaks_of, on_devices_of, prepared, train_reference
from lmexp.run import Run
from lmexp.store.lock import await_folder, writer_lock, writer_of
from lmexp.verify import coordinate_check
from lmexp.verify.layouts import TOLERANCES, Case, Report, device_cases, layout_cases
from lmexp.verify.shrinking import STEPS, shrink

DEVICE_ONLY = ["precision", "compile"]
TRANSFER = "transfer"


class Plan(NamedTuple):
    reference: Config
    tested: Config  # before each case's overrides
    cases: dict[str, Case]
    notes: list[str]


def main(argv: list[str]) -> None:
    args = _parse(argv)
    config = compose(args.overrides, args.config_dirs)
    if args.only == [TRANSFER]:
        return _verify_transfer(config, args.json) if is_leader() else None
    with session(config["hw"]):
        if args.on_device:
            real = local_setup(config)
            launchers = meet(real.hardware)
            plan = launchers.on_leader(lambda: _plan_on_device(config, real, launchers.info))
        elif is_leader():
            launchers, (shrunk, notes) = Solo(), shrink(config, _resolved)
            plan = Plan(shrunk, shrunk, layout_cases(), notes)
        else:
            return
        show: Callable[[str], None] = say if launchers.leads and not args.json else lambda line: None
        show("\n".join([*plan.notes, f"Largest relative difference from one CPU process in fp32, over {STEPS} steps:"]))
        show(f"{'':<22}" + "".join(f"{name:>11}" for name in TOLERANCES))
        reports = {}
        with _scratch_folder(config, args.on_device, launchers) as scratch:
            with _silenced():
                if not (leaks := launchers.on_leader(lambda: leaks_of(plan.reference))):  # or it would not launch
                    reference = launchers.on_leader(lambda: train_reference(plan.reference, scratch / "reference"))
            for name in () if leaks else dict.fromkeys(args.only or plan.cases):
                with _silenced():
                    reports[name] = check(plan.tested, plan.cases[name], scratch / name, reference, launchers)
                show(f"{name:<22}{_describe(plan.cases[name], reports[name])}")
                for note in reports[name].get("notes", ()):
                    show(f"  warning: {note}")
    problem = _problem(reports, leaks)
    if args.json and launchers.leads:
        print_json({"ok": not problem, "tolerances": TOLERANCES, "cases": reports, "leaks": leaks, "notes": plan.notes})
    if problem:
        raise problem
    cases = "Every chosen case that applies" if args.only else "Every case that applies"
    show(f"{cases} trains the same model, and no token sees one that it should not.")


def _verify_transfer(config: Config, as_json: bool) -> None:
    shrunk, notes = shrink(config, _resolved)
    with _silenced():
        report = coordinate_check.check_transfer(shrunk, prepared)
    if as_json:
        print_json({"ok": report["status"] == "ok", "cases": {TRANSFER: report}, "notes": notes})
    elif changes := report.get("changes"):
        say("\n".join([*notes, f"RMS change of the last block's output after {coordinate_check.STEPS} steps:"]))
        say(f"{'width x layers':<18}" + "".join(f"{size:>11}" for size in [*changes["plain"], "spread"]))
        rows = {"as configured": ("configured", "spread"), "without the rule": ("plain", "plain_spread")}
        for label, (name, spread) in rows.items():
            say(f"{label:<18}" + "".join(f"{value:>11.3g}" for value in [*changes[name].values(), report[spread]]))
    if report["status"] != "ok":
        verdict = {"mismatch": (RunError, "Rates do not transfer."), "skipped": (UserError, "Nothing was verified.")}
        error, text = verdict[report["status"]]
        raise error(f"{text} {report['reason']}")
    if not as_json:
        say("A step changes this model alike at each size, so its rates can transfer.")


def _resolved(config: Config) -> Config:
    return Run(config).config


def _plan_on_device(config: Config, real: Setup, info: RankInfo) -> Plan:
    shrunk, notes = shrink(config, _resolved, real.processes)
    ranks = counted(real.processes, f"{real.hardware.device_type} rank")
    notes.append(f"Each case runs on {ranks}. The real run's precision is {real.config['precision']}.")
    return Plan(shrunk, on_devices_of(real, info, shrunk), device_cases(real), notes)


def _parse(argv: list[str]) -> argparse.Namespace:
    command = parser("verify", __doc__)
    command.add_argument(
        "--on-device", action="store_true", help="run on the devices and nodes of the real run, and not on this CPU"
    )
    names = [*layout_cases(), *DEVICE_ONLY, TRANSFER]
    command.add_argument("--only", action="append", choices=names, help="run just this case; may repeat")
    add_json(command)
    add_overrides(command)
    args = command.parse_args(argv)
    if not args.on_device and (named := [name for name in args.only or [] if name in DEVICE_ONLY]):
        raise UserError(f"--only {named[0]} needs --on-device.")
    if TRANSFER in (args.only or []) and (args.only != [TRANSFER] or args.on_device):
        raise UserError("--only transfer compares sizes on the CPU, and not layouts: run it on its own.")
    return args


def _problem(reports: dict[str, Report], leaks: list[str]) -> Exception | None:
    faults = []
    if leaks:
        from lmexp.verify.leaks import ADVICE

        faults.append(
            f"The model leaks: a token's logits change with {' and with '.join(leaks)}, so its loss would be wrong. "
            + ADVICE
        )
    if failed := [name for name, report in reports.items() if report["status"] in ("mismatch", "failed")]:
        faults.append(f"These cases do not train the same model as one process: {', '.join(failed)}.")
    if faults:
        return RunError("\n".join(faults))
    if all(report["status"] == "skipped" for report in reports.values()):
        return UserError("Nothing was verified, since every case was skipped: see the reasons, or name other cases.")
    return None


def _describe(case: Case, report: Report) -> str:
    if "reason" in report:
        return f"  {report['status']}: {report['reason']}"
    looser = "" if case.tolerances == TOLERANCES else f" (tolerances {', '.join(map(str, case.tolerances.values()))})"
    line = "".join(f"{report[name]:>11.1e}" for name in TOLERANCES) + f"  {report['status']}{looser}"
    if "control" in report:
        noise = "".join(f"{report['control'][name]:>11.1e}" for name in TOLERANCES)
        line += f"\n{'  rounding alone':<22}{noise}\n{'  under SGD':<22}{_describe(case, report['under_sgd'])}"
    return line


@contextmanager
def _scratch_folder(config: Config, on_device: bool, launchers: Solo) -> Iterator[Path]:
    """On devices it lies beside the real run's folder, where every node must be able to see it."""

    def create() -> tuple[Path, str]:
        beside = Path(str(config["run"]["dir"] or "runs/run")).expanduser().absolute()
        parent = next(each for each in beside.parents if each.is_dir()) if on_device else None
        try:
            folder = tempfile.TemporaryDirectory(prefix="lmexp-verify-", dir=parent, ignore_cleanup_errors=True)
        except OSError as error:
            raise UserError(f"Cannot make a scratch folder in {parent}: {error.strerror}.") from None
        path = Path(stack.enter_context(folder))
        stack.enter_context(writer_lock(path))
        return path, writer_of(path)

    with ExitStack() as stack:
        scratch, writer = launchers.on_leader(create)
        launchers.on_each(lambda: await_folder(scratch, writer))
        yield scratch


@contextmanager
def _silenced() -> Iterator[None]:
    with Path(os.devnull).open("w") as nowhere, redirected(1, nowhere.fileno()), redirected(2, nowhere.fileno()):
        yield
