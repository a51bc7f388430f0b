"""lmexp beside the tools that it replaces.

make bench
make bench ARGS="--only chat --rounds 10"
make bench ARGS="hw=cuda"
"""

import argparse
import os
import shutil
import statistics
import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path

import recipe
import waiting
from contest_inputs import write_inputs
from contests import ON_A_CPU, ON_A_GPU, Contest, Lmexp, Peer
from peers.turns import WARM_UP_TURNS
from race import Entrant, race
from tools import DATA, LMEXP, path_override, print_table, ratio

CONTESTS = ON_A_CPU | ON_A_GPU
WAITS = {"nanochat": recipe.nanochat, "shakespeare": waiting.shakespeare, "starting": waiting.starting}


def hold(contest: Contest, folder: Path, options: argparse.Namespace) -> None:
    inputs, rounds = folder / "inputs", options.rounds or contest.rounds
    own = [f"hw={options.device}", f"train.steps={WARM_UP_TURNS + rounds + 1}"]
    prepared = contest.prepare(folder) if contest.prepare else []
    overrides = [*contest.workload, *prepared, *own, *options.overrides]
    flops_per_token = write_inputs(overrides, inputs) if contest.workload else None

    def start_of(index: int, entrant: Lmexp | Peer) -> tuple[list[str], dict[str, str]]:
        if isinstance(entrant, Peer):
            return [*entrant.command, str(inputs), f"--device={options.device}"], entrant.share | entrant.environment
        enters = ["logger.turns._target_=turns.Logger", path_override("run.dir", folder / f"run_{index}")]
        return [*LMEXP, *overrides, *entrant.overrides.split(), *enters], {}

    starts = {each.name: start_of(index, each) for index, each in enumerate([*contest.ours, *contest.rivals])}
    if contest.sized:
        starts["peak"] = start_of(0, Peer("peak", "matmul_peak.py"))
    with race(starts, rounds, folder) as entrants:
        peak, ours = entrants.pop("peak", None), [each.name for each in contest.ours]
        print_results(entrants, ours, options.device)
        if peak and flops_per_token:
            print_share_of_peak(entrants[ours[0]], peak, flops_per_token)


def tokens_of(entrant: Entrant) -> list[int]:
    """In each timed turn."""
    totals = [record["tokens"] for record in entrant.records[WARM_UP_TURNS - 1 :]]
    return [now - before for before, now in pairwise(totals)]


def print_results(entrants: dict[str, Entrant], ours: list[str], device: str) -> None:
    """All do the same work in a turn, so its tokens are counted once, by lmexp."""
    tokens, rows = sum(tokens_of(entrants[ours[0]])), []
    for name, entrant in entrants.items():
        last = entrant.records[-1]
        peak_bytes = entrant.peak_bytes() if device == "cpu" else last["perf/peak_memory_bytes"]
        outcome = last.get("outcome") or f"{statistics.mean(each['train/loss'] for each in entrant.records[-5:]):.3f}"
        leads = ["" if name in ours else ratio(entrant.seconds, entrants[each].seconds) for each in ours]
        rows.append([name, f"{tokens / sum(entrant.seconds):,.0f}", f"{peak_bytes / 1e9:.2f}", outcome, *leads])
    print_table(["Who", "Tokens/s", "Peak GB", "Outcome", *(f"{each} / this" for each in ours)], rows)


def print_share_of_peak(ours: Entrant, peak: Entrant, flops_per_token: float) -> None:
    peaks = [record["flops_per_second"] for record in peak.records[WARM_UP_TURNS:]]
    reached = [flops_per_token * count / seconds for count, seconds in zip(tokens_of(ours), ours.seconds, strict=True)]
    print(f"Of the matmul peak, {statistics.median(peaks) / 1e9:,.0f} GFLOP/s: {ratio(reached, peaks)}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", action="append", choices=[*CONTESTS, *WAITS])
    parser.add_argument("--rounds", type=int, help="timed turns of each entrant; more narrow the interval")
    parser.add_argument("overrides", nargs="*", help="hw=cuda, or others that change the workload for everyone")
    options = parser.parse_intermixed_args()
    if options.rounds is not None and options.rounds < 2:
        parser.error("an interval takes at least two rounds")
    if not (DATA / "text").is_dir():
        parser.error(f"{DATA} lacks the files that docs/benchmarks.md lists: set LMEXP_TEST_DATA")
    options.device = "cuda" if "hw=cuda" in options.overrides else "cpu"
    os.environ["BENCH_FP32"] = "1" * ("precision=fp32" in options.overrides)  # for the peers

    for name in options.only or (ON_A_GPU if options.device == "cuda" else [*ON_A_CPU, *WAITS]):
        print(f"## {name}\n", flush=True)
        folder = Path(tempfile.mkdtemp(prefix="lmexp-bench-"))
        (WAITS.get(name) or partial(hold, CONTESTS[name]))(folder, options)
        shutil.rmtree(folder)  # kept after a failure, for its logs


if __name__ == "__main__":
    main()
