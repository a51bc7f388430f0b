"""Whether the best rate at width 64 is still the best at 256, with and without `model.base_width`.

python benchmarks/transfer.py
"""

import contextlib
import statistics
import sys
import tempfile
from functools import cache

import lmexp

COMMON = ["hw=cpu", "optimizer=adamw", "model.layers=2", "data.seq_len=64", "train.steps=300", "eval.loss.limit=500"]
RULES = {
    "none": (),
    "`base_width=64`": ("model.base_width=64",),
    "the same with `base_final_gain=1`": ("model.base_width=64", "model.base_final_gain=1"),
}
FIRST_RATE = 4e-3
SEEDS = (0, 1, 2)


@cache
def loss(rule: tuple[str, ...], width: int, rate: float, seed: int) -> float:
    size = [f"model.width={width}", f"model.heads={width // 16}", f"model.mlp_width={3 * width}"]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        run = lmexp.train(*COMMON, *rule, *size, f"optimizer.lr={rate}", f"seed={seed}", f"run.dir={folder}")
    return run.last_metrics["val/loss"]


def best_rate(rule: tuple[str, ...], width: int, rate: float) -> float:
    """Downhill on a grid of factor 2, under the first seed."""
    best = min((rate / 2, rate, rate * 2), key=lambda each: loss(rule, width, each, SEEDS[0]))
    return rate if best == rate else best_rate(rule, width, best)


def over_seeds(rule: tuple[str, ...], width: int, rate: float) -> str:
    losses = [loss(rule, width, rate, seed) for seed in SEEDS]
    return f"{statistics.fmean(losses):.3f} ± {statistics.stdev(losses):.3f}"


def main() -> None:
    print("| Rule | Best rate at 64 | Best rate at 256 | Loss at 256, at its best rate | Lost by the rate of 64 |")
    print("|---" * 5 + "|")
    for name, rule in RULES.items():
        narrow = best_rate(rule, 64, FIRST_RATE)
        wide = best_rate(rule, 256, narrow)
        cost = loss(rule, 256, narrow, SEEDS[0]) - loss(rule, 256, wide, SEEDS[0])
        print(f"| {name} | {narrow:g} | {wide:g} | {over_seeds(rule, 256, wide)} | {cost:+.3f} |", flush=True)


if __name__ == "__main__":
    main()
