"""How preparing and resuming grow with the corpus: many documents and one file, at each size.

Every measurement is a fresh process with an empty cache of its own.

    python benchmarks/data_growth.py [--megabytes 100 1000] [--tokenizer openai-community/gpt2]
"""

import argparse
import itertools
import json
import multiprocessing
import os
import resource
import sysconfig
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from lmexp.contracts import Cursor, Share
from lmexp.data import Text, load_tokenizer
from lmexp.data.order import read_steps

BATCH_SIZE, SEQ_LEN, DOCUMENT_CHARS = 16, 1024, 3000


def write_corpus(path: Path, megabytes: float) -> None:
    """The standard library's source, over and over."""
    text = "".join(file.read_text() for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    documents = [text[start : start + DOCUMENT_CHARS] for start in range(0, len(text), DOCUMENT_CHARS)]
    with path.open("w", encoding="utf-8") as file:
        for document in itertools.islice(itertools.cycle(documents), int(megabytes * 1e6 / DOCUMENT_CHARS)):
            file.write(json.dumps({"text": document}) + "\n" if path.suffix == ".jsonl" else document)


def prepare(path: Path, tokenizer: Path) -> tuple[float, float]:
    """Seconds, and the process's peak memory in MB."""
    source, loaded = Text(path=str(path), seq_len=SEQ_LEN), load_tokenizer(tokenizer)
    start = time.perf_counter()
    source.load(loaded)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def resume(path: Path, tokenizer: Path, streaming: bool, cursor: Cursor) -> float:
    """Seconds from nothing to the next step's rows."""
    source, loaded = Text(path=str(path), seq_len=SEQ_LEN, streaming=streaming), load_tokenizer(tokenizer)
    start = time.perf_counter()
    next(read_steps(source.load(loaded).train, cursor, BATCH_SIZE, Share(), seed=0))
    return time.perf_counter() - start


def stream_cursors(path: Path, tokenizer: Path, steps: int) -> list[Cursor]:
    """After the first step and after the last."""
    stream = Text(path=str(path), seq_len=SEQ_LEN, streaming=True).load(load_tokenizer(tokenizer)).train
    cursors = (cursor for _, cursor in read_steps(stream, Cursor(), BATCH_SIZE, Share(), seed=0))
    return [next(cursors), next(itertools.islice(cursors, steps - 2, None))]


def save_tokenizer(name: str, folder: Path) -> None:
    load_tokenizer(name).save(folder)


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(name: str, megabytes: float, tokenizer_name: str, stream_steps: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LMEXP_CACHE"] = folder
        path, tokenizer = Path(folder, name), Path(folder, "tokenizer")
        alone(save_tokenizer, tokenizer_name, tokenizer)
        write_corpus(path, megabytes)
        seconds, peak = alone(prepare, path, tokenizer)
        cached = [alone(resume, path, tokenizer, False, Cursor(step * BATCH_SIZE)) for step in (1, 10**6)]
        cursors = alone(stream_cursors, path, tokenizer, stream_steps)
        streamed = [alone(resume, path, tokenizer, True, cursor) for cursor in cursors]
    resumes = [f"{first:.3f} / {last:.3f}" for first, last in (cached, streamed)]
    return [name, f"{megabytes:g}", f"{seconds:.1f}", f"{megabytes / seconds:.1f}", f"{peak:.0f}", *resumes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000])
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--stream-steps", type=int, default=4000)
    args = parser.parse_args()
    resumes = f"Resume at step 1 / 1,000,000, s | Stream: at step 1 / {args.stream_steps:,}, s"
    print(f"| Corpus | MB | Prepare, s | MB/s | Peak memory, MB | {resumes} |\n" + "|---" * 7 + "|")
    for name, megabytes in itertools.product(("documents.jsonl", "one_file.txt"), args.megabytes):
        print("|", " | ".join(measure(name, megabytes, args.tokenizer, args.stream_steps)), "|", flush=True)


if __name__ == "__main__":
    main()
