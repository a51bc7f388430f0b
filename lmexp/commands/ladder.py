"""Tune and train each variant at several sizes and lengths, and say whether it beats the baseline at scale."""

import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from lmexp.commands.common import add_overrides, parser, print_json, stdout_reserved
from lmexp.commands.scaling import add_outputs, report_on
from lmexp.compare.measurement import check_alike
from lmexp.compare.page import check_page
from lmexp.config.composition import Composer, explained, overrides_of
from lmexp.config.hydra_compat import isolated
from lmexp.config.keys import key_of
from lmexp.config.overrides import parse, with_quotes
from lmexp.console import abbreviate, counted, say
from lmexp.errors import UserError
from lmexp.launch.session import is_leader
from lmexp.launch.sweep import Sweep
from lmexp.launch.sweeper import Sweeper, counted_grid, runs_side_by_side, sweep_folder
from lmexp.scaling.ladder import Ladder
from lmexp.scaling.plan import TUNING_LENGTH, TUNING_RUNS, Plan, Variant, merged
from lmexp.scaling.points import MANIFEST, METRIC
from lmexp.store.secrets import redact

DEFAULT_BUDGET = 2.5e13
NAMING_KEYS = ["model.width", "train.steps", "optimizer.lr", "seed"]


def main(argv: list[str]) -> None:
    args = _parse(argv)
    composer, typed = Composer(args.config_dirs, quiet=not is_leader()), with_quotes(args.overrides)
    composed = composer.with_hydra(typed, sweep=True)
    with isolated(composed), explained(), stdout_reserved(args.json):
        ladder = _prepare(args, composer, composed, typed)
        plan, leads = ladder.plan.as_json(), ladder.sweeper.launchers.leads
        if leads:
            say(describe(plan, ladder.folder))
        if not args.dry_run:
            ladder.train()
            if leads:
                say("\n" + _describe_rates(ladder))
    if leads and not args.dry_run:
        report_on(ladder.folder, args, extra={"folder": str(ladder.folder), "plan": plan})
    elif leads and args.json:
        print_json({"plan": plan})


def _parse(argv: list[str]) -> Namespace:
    command = parser("ladder", __doc__)
    command.add_argument(
        "--variant",
        action="append",
        default=[],
        metavar="OVERRIDES",
        help="a change to the baseline, in one string; may repeat. In key=a,b the first value is the baseline's",
    )
    command.add_argument(
        "--budget", type=float, default=DEFAULT_BUDGET, metavar="FLOPS", help="of all runs; default: %(default)g"
    )
    command.add_argument("--sizes", type=int, default=4, metavar="N", help="how many; default: %(default)s")
    command.add_argument("--dry-run", action="store_true", help="check the plan and print it, but train nothing")
    add_outputs(command)
    add_overrides(command)
    args = command.parse_args(argv)
    if not 0 < args.budget < 1e27:
        raise UserError(f"--budget is a number of FLOPs, such as 1e15, and is {args.budget:g}.")
    if not 3 <= args.sizes <= 12:
        raise UserError(f"A ladder has 3 to 12 sizes, and --sizes is {args.sizes}.")
    if args.html:
        check_page(args.html)
    return args


def _prepare(args: Namespace, composer: Composer, composed: DictConfig, typed: list[str]) -> Ladder:
    overrides = parse(overrides_of(composed.hydra))
    swept = [key_of(each.get_key_element()) for each in overrides if each.is_sweep_override()]
    if "run.dir" in swept:
        raise UserError("run.dir is the one folder that holds the ladder: give a single value.")
    grid = counted_grid([each for each in overrides if key_of(each.get_key_element()) != "seed"])
    seeds = counted_grid([each for each in overrides if key_of(each.get_key_element()) == "seed"])
    named = {" ".join(each for each in job if key_of(each) in swept) or "baseline": job for job in grid}
    added = [_overrides_in(text) for text in args.variant]
    named |= {" ".join(each): merged(grid[0], each) for each in added}
    keys = dict.fromkeys(
        [*(key for key in swept if key != "seed"), *(key_of(one) for each in added for one in each), *NAMING_KEYS]
    )
    jobs = Sweep(Path(), list(keys), composer.config_dirs, runs_side_by_side(composed), searches=False)
    sweeper = Sweeper(composer, composed, jobs, grid[0])
    folder = sweeper.launchers.on_leader(lambda: sweep_folder(composed.run.dir, "ladder_"))
    if args.html and args.html.resolve() in (folder.resolve(), folder.resolve() / MANIFEST):
        raise UserError(f"The ladder itself writes {args.html}: give --html another file.")
    jobs.group = folder.name
    variants = [Variant(redact(name), job, sweeper.run_of(job)) for name, job in named.items()]
    measured = {each.name: (each.run.config, each.run.fingerprints) for each in variants}
    check_alike(measured, METRIC, "Give the variants one tokenizer, one data.val_path and the same eval.loss keys.")
    seed_values = list(dict.fromkeys(sweeper.run_of([*grid[0], *each]).config["seed"] for each in seeds))
    ladder = Ladder(Plan(variants, seed_values, args.budget, args.sizes, sweeper.run_of), sweeper, typed, folder)
    sweeper.launchers.on_leader(ladder.check)
    return ladder


def _overrides_in(variant: str) -> list[str]:
    try:
        overrides = with_quotes(shlex.split(variant))
    except ValueError as error:
        raise UserError(f"Cannot read --variant {variant!r}: {str(error).lower()}.") from None
    if not overrides or any(key_of(each).startswith(("seed", "run.dir", "hydra")) for each in overrides):
        raise UserError(f"--variant {variant!r} must change the experiment, and not its seed, folder or launcher.")
    return overrides


def describe(plan: dict[str, Any], folder: Path) -> str:
    lines = []
    for index, variant in enumerate(plan["variants"]):
        lines.append(variant["name"] + " (the baseline)" * (index == 0 and variant["name"] != "baseline"))
        lines += [
            f"  width {model['width']} x {model['layers']} layers, {counted(model['heads'], 'head')}: "
            f"{abbreviate(model['parameters'])} parameters, seeds {model['seeds']}"
            for model in variant["models"]
        ]
        sharing = "forked from the one before" if any(variant["forks_at"]) else "trained from the start"
        lines += [
            f"  steps {variant['steps']}, or {', '.join(map(abbreviate, variant['tokens']))} tokens; each {sharing}",
            f"  rate tuned at the smallest size, over {variant['steps'][TUNING_LENGTH]:,} steps",
        ]
    cost = f"About {plan['runs']} runs and {plan['flops']:.2g} FLOPs, if a rate takes {TUNING_RUNS} tries, in {folder}"
    return "\n".join([*lines, cost])


def _describe_rates(ladder: Ladder) -> str:
    rates = {each.name: each.rates(ladder.best_doublings(each)) for each in ladder.plan.variants}
    return "\n".join(
        f"The best rate of {name}: " + " ".join(f"{key}={value:g}" for key, value in best.items())
        for name, best in rates.items()
    )
