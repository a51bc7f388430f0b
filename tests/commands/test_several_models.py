"""`eval` and `generate` with several models give what each gives alone, under the same settings."""

import json

import pytest

from tests.harness import Command, read_metrics

TEXT = "".join(f"{number} times {number % 7} is {number * (number % 7)}.\n" for number in range(300))
TINY = [
    *("model.width=32", "model.layers=1", "model.heads=2", "data=text", "data.path=text.txt", "data.seq_len=16"),
    *("train.steps=3", "train.batch_size=4", "precision=fp32", "run.sample_tokens=0"),
]


@pytest.fixture(scope="module")
def lmexp(tmp_path_factory):
    lmexp = Command(tmp_path_factory.mktemp("several"))
    (lmexp.folder / "text.txt").write_text(TEXT)
    lmexp(*TINY, "data.seq_len=32", "run.dir=long")
    lmexp(*TINY, "seed=1", "run.dir=sweep/seed=1")
    lmexp(*TINY, "tokenizer=chars", "run.dir=chars")
    return lmexp


def test_all_get_the_shortest_rows_and_windows(lmexp):
    evals = ["eval=[loss,perplexity]", "eval.perplexity.path=text.txt"]
    report = lmexp("eval", "long", "sweep/seed=1", *evals, "--json").json
    assert [each["model"] for each in report["models"]] == ["long", "sweep/seed=1"] and report["left_out"] == []
    long, short = (each["metrics"] for each in report["models"])
    assert long == lmexp("eval", "long", *evals, "data.seq_len=16", "eval.perplexity.window=16", "--json").json
    assert short["val/loss"] == pytest.approx(read_metrics(lmexp.folder / "sweep/seed=1", "val/loss")[-1], rel=1e-6)


def test_a_model_that_is_no_run_is_scored_on_the_runs_data(lmexp):
    lmexp("export", "long", "exported")
    done = lmexp("eval", "exported", "long", "--step", 3, "--json")
    exported, run = (each["metrics"] for each in done.json["models"])
    assert exported == pytest.approx(run, rel=1e-5) and "warning" not in done.stderr


def test_losses_for_each_token_are_not_shown_across_tokenizers(lmexp):
    done = lmexp("eval", "sweep/seed=1", "chars")
    rows = [line.split() for line in done.stdout.splitlines() if "val/" in line]
    logged = [read_metrics(lmexp.folder / run, "val/bits_per_byte")[-1] for run in ("sweep/seed=1", "chars")]
    assert rows == [["val/bits_per_byte", *(f"{value:.4f}" for value in logged)]]
    assert "Left out val/loss, val/perplexity" in done.stderr and "tokenizer" in done.stderr


def test_a_base_and_its_tuned_run_get_the_scores_from_before_and_after(lmexp):
    chats = (json.dumps({"prompt": f"{number}?", "completion": f"It is {number}."}) for number in range(40))
    (lmexp.folder / "chats.jsonl").write_text("\n".join(chats))
    lmexp("init_from=long", "data=chat", "data.path=chats.jsonl", "data.seq_len=48", *TINY[6:], "run.dir=tuned")
    losses = [each["metrics"]["val/loss"] for each in lmexp("eval", "long", "tuned", "--json").json["models"]]
    assert losses == pytest.approx(read_metrics(lmexp.folder / "tuned", "val/loss"), rel=1e-6)
    on_text = lmexp("eval", "long", "tuned", "eval=perplexity", "eval.perplexity.path=text.txt", "--json").json
    assert on_text["left_out"] == []  # the template's tokens change no text


def test_a_run_that_trained_on_the_validation_data_is_refused(lmexp):
    lmexp(*TINY, "data.val_fraction=0", "run.dir=all")
    assert "all: all trained on 97% of the validation data" in lmexp("eval", "all", "long", status=2).stderr
    (lmexp.folder / "other.txt").write_text("Nothing here is a product.\n" * 50)
    lmexp(*TINY[3:], "init_from=all", "data.path=other.txt", "data.val_fraction=0", "run.dir=elsewhere")
    assert "all trained on 97% of the validation data" in lmexp("eval", "elsewhere", "long", status=2).stderr
    assert "all trained on 97%" in lmexp(*TINY[3:], "init_from=elsewhere", status=2).stderr
    assert "all trained on 100%" in lmexp("eval", "all", "long", "data.val_path=text.txt", status=2).stderr
    assert "val/loss" in lmexp("eval", "all", "data.val_path=text.txt").stdout


def test_generate_gives_each_models_own_text(lmexp):
    flags = ["--prompt", "1 times", "--max-tokens", 8]
    alone = [{"model": run} | lmexp("generate", run, *flags, "--json").json for run in ("long", "chars")]
    assert lmexp("generate", "long", "chars", *flags, "--json").json == {"models": alone}
    lines = lmexp("generate", "long", "chars", *flags).stdout.splitlines()
    assert ["long", "chars"] in map(str.split, lines) and any(line.count("1 times") == 2 for line in lines)
    assert "chars: " in lmexp("generate", "long", "chars", "--prompt", "é", status=2).stderr


@pytest.mark.parametrize(("other_bytes", "left_out"), [(1005, []), (1100, ["val/bits_per_byte"])])
def test_bits_per_byte_of_other_texts_are_left_out(other_bytes, left_out):
    from lmexp.commands.alike import Way, _unlike

    ways = [Way({}, {}, target_bytes=size) for size in (1000, other_bytes)]
    assert _unlike(ways, [{"val/bits_per_byte": 2.0}] * 2) == left_out
