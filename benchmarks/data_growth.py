"""How preparing and resuming grow with the corpus: many documents and one file, at each size. With --threads,
how a stream's speed grows with a rank's threads.

Every measurement is a fresh process with an empty cache of its own.

    python benchmarks/data_growth.py [--megabytes 100 1000] [--tokenizer openai-community/gpt2]
    python benchmarks/data_growth.py --threads 2 4 8 16 --tokenizer openai-community/gpt2
"""

import argparse
import itertools
import json
import multiprocessing
import os
import resource
import statistics
import sysconfig
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from lmexp.contracts import Cursor, Share
from lmexp.data import Text, load_tokenizer
from lmexp.data.order import read_steps

BATCH_SIZE, SEQ_LEN, DOCUMENT_CHARS = 16, 1024, 3000
WARM_UP_STEPS, ROUND_SECONDS = 60, 4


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


def stream_speeds(path: Path, tokenizer: Path, thread_counts: list[int], rounds: int) -> list[list[float]]:
    """Tokens a second in each round, for each count. The counts take turns, since a host's speed drifts."""
    import torch

    stream = Text(path=str(path), seq_len=SEQ_LEN, streaming=True).load(load_tokenizer(tokenizer)).train

    def speed(threads: int) -> float:
        torch.set_num_threads(threads)
        with closing(stream.read(Cursor(), BATCH_SIZE, Share(), seed=0)) as steps:
            next(itertools.islice(steps, WARM_UP_STEPS, None))
            start, count = time.perf_counter(), 0
            while (seconds := time.perf_counter() - start) < ROUND_SECONDS:
                count += len(next(steps)[0]) * SEQ_LEN
        return count / seconds

    return [[speed(threads) for threads in thread_counts] for _ in range(rounds)]


def print_stream_speeds(tokenizer_name: str, thread_counts: list[int], rounds: int) -> None:
    thread_counts = sorted({1, *thread_counts})
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LMEXP_CACHE"] = folder
        path, tokenizer = Path(folder, "documents.jsonl"), Path(folder, "tokenizer")
        alone(save_tokenizer, tokenizer_name, tokenizer)
        write_corpus(path, 100)
        speeds = alone(stream_speeds, path, tokenizer, thread_counts, rounds)
    print("| Threads | Tokens/s | Against one thread in the same round: median (range) |\n|---|---|---|")
    for index, threads in enumerate(thread_counts):
        speed, ratios = statistics.median(each[index] for each in speeds), [each[index] / each[0] for each in speeds]
        print(
            f"| {threads} | {speed:,.0f} | {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |"
        )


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
    parser.add_argument("--threads", type=int, nargs="+")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.threads:
        print_stream_speeds(args.tokenizer, args.threads, args.rounds)
        return
    resumes = f"Resume at step 1 / 1,000,000, s | Stream: at step 1 / {args.stream_steps:,}, s"
    print(f"| Corpus | MB | Prepare, s | MB/s | Peak memory, MB | {resumes} |\n" + "|---" * 7 + "|")
    for name, megabytes in itertools.product(("documents.jsonl", "one_file.txt"), args.megabytes):
        print("|", " | ".join(measure(name, megabytes, args.tokenizer, args.stream_steps)), "|", flush=True)


if __name__ == "__main__":
    main()
