"""In each turn, on one core, GPT-2's tokens of the same amount of text: as lmexp's batches, or from the tokenizer."""

import json
import os
from collections.abc import Iterator
from itertools import count, cycle, islice
from pathlib import Path

from common import parser
from turns import report

TOKENIZER, TOKENS_PER_TURN = "openai-community/gpt2", 2**18


def with_lmexp(file: Path) -> Iterator[int]:
    from lmexp.contracts import Cursor, Share
    from lmexp.data import Text, batches, load_tokenizer

    dataset = Text(path=str(file), streaming=True, seq_len=1024, val_fraction=0).load(load_tokenizer(TOKENIZER))
    return (batch.tokens for batch, _ in batches(dataset, Cursor(), batch_size=16, share=Share(), seed=0))


def bare(documents: list[str]) -> Iterator[int]:
    """The text is in memory already, and the ids stay in the library's own lists."""
    from tokenizers import Tokenizer

    tokenizer, texts = Tokenizer.from_pretrained(TOKENIZER), cycle(documents)
    while True:
        yield sum(len(each.ids) for each in tokenizer.encode_batch_fast(list(islice(texts, 16))))


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--lmexp", action="store_true")
    args = options.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    lines = Path(os.environ["LMEXP_TEST_DATA"], "text", "c4_sample.jsonl").read_text().splitlines()
    file = args.inputs.with_name(f"{os.getpid()}.jsonl")
    file.write_text("\n".join(islice(cycle(lines), 50_000)))
    counts = with_lmexp(file) if args.lmexp else bare([json.loads(line)["text"] for line in lines])
    tokens = 0
    for turn in count(1):
        while tokens < turn * TOKENS_PER_TURN:
            tokens += next(counts)
        report({"tokens": tokens, "outcome": f"{tokens / 1e6:.1f}M tokens"})


if __name__ == "__main__":
    main()
