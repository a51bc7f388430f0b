"""Loss, speed and memory of each low-bit mode and optimizer against pure bf16, on equal tokens.

    python benchmarks/low_bit.py [--only loss | speed]

The targets: the int8 modes within 1% of bf16's loss, and int8_mixed at 1.3 times its speed at width 1024.
Two cores cannot train that width for long, so the loss comes from a small model.
"""

import itertools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from method_runs import (
    ADAMW,
    LMEXP,
    SMALL_MODEL,
    final,
    parser,
    print_table,
    records,
    run_dir,
    spread,
    sweep_seeds,
)

MODES = {
    "bf16": [],
    "int8_mixed": ["quantize=int8_mixed"],
    "int8_weights": ["quantize=int8_weights", "optimizer=adamw_bf16_sr"],
    "bitnet": ["quantize=bitnet"],
    "adamw_bf16_sr": ["optimizer=adamw_bf16_sr"],
    "adamw_8bit": ["optimizer=adamw_8bit"],
    "adamw_4bit": ["optimizer=adamw_4bit"],
}
WIDE = ["model.width=1024", "model.layers=2", "model.heads=8", "data.seq_len=128", "train.batch_size=16"]
WIDE_STEPS = 4  # the first is a warm-up


def main() -> None:
    command = parser(__doc__, "low_bit", steps=500)
    command.add_argument("--only", choices=["loss", "speed"])
    command.add_argument("--modes", nargs="+", choices=list(MODES)[1:], default=list(MODES)[1:])
    options = command.parse_args()
    modes = {
        name: [*SMALL_MODEL, *ADAMW, "precision=bf16", *MODES[name], *options.overrides]
        for name in ("bf16", *options.modes)
    }
    if options.only != "speed":
        compare_losses(modes, options.out, options.seeds, options.steps)
    if options.only != "loss":
        compare_speeds(modes, options.seeds)


def compare_losses(modes: dict[str, list[str]], out: Path, seeds: int, steps: int) -> None:
    losses = {}
    for name, mode in modes.items():
        runs = sweep_seeds(out / name, seeds, [*mode, f"train.steps={steps}", "train.log_every=100"])
        losses[name] = [final(run, "val/loss") for run in runs]
    baseline = statistics.mean(losses["bf16"])
    print_table(
        ["Mode", "Validation loss", "Against bf16"],
        (
            [name, spread(each, ".4f"), f"{statistics.mean(each) / baseline - 1:+.2%}"]
            for name, each in losses.items()
        ),
    )


def compare_speeds(modes: dict[str, list[str]], seeds: int) -> None:
    """Interleaved, since a shared host's speed drifts; and in fresh processes, for their peak memory."""
    speeds: dict[str, list[float]] = {name: [] for name in modes}
    peaks = {}
    for seed, (name, mode) in itertools.product(range(seeds), modes.items()):
        with tempfile.TemporaryDirectory() as folder:
            run = [f"train.steps={WIDE_STEPS}", "eval=none", f"seed={seed}", run_dir(Path(folder))]
            subprocess.run([*LMEXP, *mode, *WIDE, *run], check=True, stdout=sys.stderr)
            warm = records(Path(folder))[1:]
        speeds[name].append(statistics.median(record["perf/tokens_per_second"] for record in warm))
        peaks[name] = warm[-1]["perf/peak_memory_bytes"]
    ratios = {
        name: [a / b for a, b in zip(each, speeds["bf16"], strict=True)] for name, each in speeds.items()
    }
    print_table(
        ["Mode", "Tokens/s", "Against bf16 (median)", "Peak memory (MB)"],
        (
            [
                name,
                spread(speeds[name], ",.0f"),
                f"{statistics.median(ratios[name]):.2f}x",
                f"{peaks[name] / 1e6:,.0f}",
            ]
            for name in modes
        ),
    )


if __name__ == "__main__":
    main()
