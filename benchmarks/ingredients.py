"""What each ingredient of `experiment=modern` is worth, and two that it leaves out, by a ladder.

python benchmarks/ingredients.py code|prose FOLDER
"""

import subprocess
import sys
from pathlib import Path
from typing import Any

from tools import DATA, LMEXP, path_override
from torch import Tensor, nn

from lmexp.models import Context, DecoderConfig
from lmexp.modern import ModernAttention

LADDER = ["experiment=modern", "tokenizer.size=1024", "train.batch_size=16", "hw.threads=1", "--budget=4.5e13"]
PROSE = [DATA / "text" / name for name in ("wikitext2_raw_test.txt", "c4_sample.jsonl")]
TEXTS = {"code": [], "prose": ["data=text", f"data.path={[str(each) for each in PROSE]}"]}
VARIANTS = [
    "model.embedding.bigram_rows=0",
    "model.attention.key_offset=false",
    "model.attention.value_gain=0",
    "model.attention._target_=ingredients.GatedHeads",
    "optimizer.neuron_beta=0.9 optimizer.coefficients=polar_express",
]


class GatedHeads(ModernAttention):
    def __init__(self, config: DecoderConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self.gate = nn.Linear(config.width, config.heads, bias=False)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        heads = self.attend(hidden, context).unflatten(-1, (-1, self.head_size))
        return self.out((2 * self.gate(hidden).sigmoid()[..., None] * heads).flatten(-2))


def main(text: str, folder: str) -> None:
    flags = [f"--config-dir={Path(__file__).parent}", *(f"--variant={each}" for each in VARIANTS)]
    subprocess.run(
        [*LMEXP, "ladder", *LADDER, *TEXTS[text], *flags, path_override("run.dir", Path(folder))], check=True
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
