"""A real ladder whose right answers are known.

python benchmarks/known_answers.py runs/known

Five variants are the baseline with other starting weights, one does its MLP's work twice, and one starts its tuning
from another rate. Each is judged as if it were the only one, which gives it the narrowest interval.
"""

import subprocess
import sys
from pathlib import Path

from torch import Tensor

from lmexp.models import MLP, Block, DecoderConfig

LADDER = ["model.layers=2", "data.seq_len=64", "eval.loss.limit=512", "hw.threads=1", "--sizes=2", "--budget=2.4e13"]
VARIANTS = [
    *(f"model.block._target_=known_answers.Renamed model.block.copy={copy}" for copy in range(5)),
    "model.mlp._target_=known_answers.Twice",
    "optimizer.lr=0.0035 optimizer.adamw.lr=0.000525",
]


class Twice(MLP):
    def forward(self, hidden: Tensor) -> Tensor:
        return (super().forward(hidden) + super().forward(hidden)) / 2


class Renamed(Block):
    """A weight's starting values are drawn by its name, so this draws others and changes nothing else."""

    def __init__(self, config: DecoderConfig, copy: int) -> None:
        super().__init__(config)
        for part, names in ((self.attention, "qkv"), (self.mlp, ("gate", "up"))):
            for name in names:
                vars(part)[name] = layer = part._modules.pop(name)
                part.add_module(f"{name}_{copy}", layer)


def main(folder: str) -> None:
    from lmexp.scaling import study_of
    from lmexp.scaling.record import Record, read_record
    from lmexp.scaling.report import sentences

    flags = [f"--config-dir={Path(__file__).parent}", *(f"--variant={each}" for each in VARIANTS)]
    subprocess.run([sys.executable, "-m", "lmexp", "ladder", *LADDER, *flags, f"run.dir={folder}"], check=True)
    record = read_record(Path(folder))
    assert isinstance(record, Record)
    for entry in record.variants[1:]:
        print(*sentences(study_of(record.results([record.variants[0], entry]))))


if __name__ == "__main__":
    main(sys.argv[1])
