"""Hold `lmexp eval` on GPT-2 against its published perplexity, and against lm-evaluation-harness row by row.

    python -m venv ../peer && ../peer/bin/pip install lm_eval accelerate
    python benchmarks/published_scores.py --peer-python ../peer/bin/python

It exits 1 on a disagreement. The harness's scores are kept in --out and reused; lmexp's are always measured.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "openai-community/gpt2"
PUBLISHED_PERPLEXITY = 29.94  # karpathy/llm.c, pull request 276
TASKS = {  # our file, and the harness's definition
    "arc_easy": ("eval/arc_easy_validation.jsonl", "arc/arc_easy.yaml"),
    "hellaswag": ("eval/hellaswag_activitynet.jsonl", "hellaswag/hellaswag.yaml"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=["perplexity", *TASKS], default=["perplexity", *TASKS])
    parser.add_argument("--data", type=Path, default=os.environ.get("LMEXP_TEST_DATA", "../shared/data"))
    parser.add_argument("--out", type=Path, default="runs/published_scores")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has lm_eval")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    data, out = options.data.resolve(), options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    if options.as_peer:
        run_harness(options.only[0], data, out)
        return

    passed = [
        check_perplexity(data) if name == "perplexity" else check_task(name, data, out, options.peer_python)
        for name in options.only
    ]
    sys.exit(0 if all(passed) else 1)


def evaluate(name: str, **keys: object) -> dict[str, float]:
    overrides = [f"eval.{name}.{key}={json.dumps(value, default=str)}" for key, value in keys.items()]
    command = [sys.executable, "-m", "lmexp", "eval", MODEL, f"eval={name}", *overrides, "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def check_perplexity(data: Path) -> bool:
    metrics = evaluate("perplexity", path=data / "text/wikitext2_raw_test.txt", window=1024, stride=1024)
    value, tokens = metrics["perplexity/value"], metrics["perplexity/tokens"]
    print(f"perplexity: {value:.4f} over {tokens:,.0f} tokens; published {PUBLISHED_PERPLEXITY}", flush=True)
    return abs(value / PUBLISHED_PERPLEXITY - 1) < 0.01


def check_task(name: str, data: Path, out: Path, peer_python: str) -> bool:
    if not (out / f"{name}.json").exists():
        arguments = ["--as-peer", "--only", name, "--data", data, "--out", out]
        subprocess.run([peer_python, __file__, *arguments], check=True)
    peer = json.loads((out / f"{name}.json").read_text())
    answers_file = out / f"{name}_lmexp.jsonl"
    metrics = evaluate(name, path=data / TASKS[name][0], answers_file=answers_file)
    answers = [json.loads(line) for line in answers_file.read_text().splitlines()]

    agreeing, largest_gap = 0, 0.0
    rows = zip(answers, peer["log_likelihoods"], peer["acc_norm"], strict=True)
    for ours, theirs, right_when_normalised in rows:
        same_norm = (ours["choice_norm"] == ours["answer"]) == right_when_normalised
        agreeing += ours["choice"] == theirs.index(max(theirs)) and same_norm
        gaps = (abs(a - b) for a, b in zip(ours["log_likelihoods"], theirs, strict=True))
        largest_gap = max(largest_gap, *gaps)
    print(f"{name}: {agreeing} of {len(answers)} rows agree with lm_eval {peer['version']}")
    print(f"  largest difference in a log-likelihood: {largest_gap:.1e}")
    for kind in ("acc", "acc_stderr", "acc_norm", "acc_norm_stderr"):
        print(f"  {kind}: {metrics[f'{name}/{kind}']:.4f} against {peer['results'][f'{kind},none']:.4f}", flush=True)
    return agreeing == len(answers)


def run_harness(name: str, data: Path, out: Path) -> None:
    """The harness's own definition of the task, pointed at our file."""
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    file, definition = TASKS[name]
    task = {
        "include": str(Path(lm_eval.__file__).parent / "tasks" / definition),
        "task": name,
        "tag": [],
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {"validation": str(data / file)}},
        "training_split": None,
        "test_split": None,
    }
    model = HFLM(MODEL, dtype="float32", device="cpu", batch_size=8)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "task.yaml").write_text(json.dumps(task))
        tasks = TaskManager(include_path=folder, include_defaults=False)
        report = lm_eval.simple_evaluate(model, tasks=[name], task_manager=tasks, log_samples=True)
    samples = sorted(report["samples"][name], key=lambda sample: sample["doc_id"])
    result = {
        "version": lm_eval.__version__,
        "results": report["results"][name],
        "log_likelihoods": [[float(each[0]) for each in sample["filtered_resps"]] for sample in samples],
        "acc_norm": [sample["acc_norm"] for sample in samples],
    }
    (out / f"{name}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
