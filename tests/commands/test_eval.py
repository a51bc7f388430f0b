import json
import math

import pytest
import torch

import lmexp as api
from lmexp.errors import UserError
from tests.commands.support import TEXT, TINY
from tests.experiments import write_documents
from tests.harness import Command, read_metrics

PIQA = [
    {"goal": "Two times two?", "sol1": "four", "sol2": "twenty-two, as everybody knows", "label": 0},
    {"goal": "Half of six?", "sol1": "6", "sol2": "3", "label": 1},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval")
    (folder / "text.txt").write_text(TEXT)
    (folder / "piqa.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PIQA))
    return folder


@pytest.fixture(scope="module")
def evals(folder):
    return [f"eval.piqa.path={folder}/piqa.jsonl", f"eval.perplexity.path={folder}/text.txt"]


@pytest.fixture(scope="module")
def run(folder, evals):
    """Trained with dropout, whose draws an eval must not disturb."""
    every = ["eval.loss.every=2", "eval.piqa.every=1"]
    Command(folder)(
        *TINY, "model.dropout=0.1", "data.path=text.txt", "eval=[piqa,perplexity]", *evals, *every, "run.dir=run"
    )
    return folder / "run"


def test_evaluating_does_not_change_the_training_curve(lmexp, run, folder):
    lmexp(*TINY, "model.dropout=0.1", f"data.path={folder}/text.txt", "eval=none", "run.dir=plain")
    assert len(read_metrics(run, "piqa/acc")) == 4
    assert read_metrics(lmexp.folder / "plain", "train/loss") == read_metrics(run, "train/loss")


def test_by_default_it_gives_the_validation_loss_of_the_chosen_step(lmexp, run):
    metrics = lmexp("eval", run, "--step", 2, "--json").json
    assert set(metrics) == {"val/loss", "val/perplexity", "val/bits_per_byte"}
    assert metrics["val/loss"] == pytest.approx(read_metrics(run, "val/loss")[0], rel=1e-5)


@pytest.mark.parametrize(
    "layout",
    [
        "single",
        "fsdp",
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in ("ddp", "tp", "pipeline", "deepspeed", "deepspeed_pipeline")
        ),
    ],
)
def test_named_evals_run_alone_and_give_trainings_scores_under_any_layout(lmexp, run, evals, layout):
    metrics = lmexp("eval", run, "eval=[piqa,perplexity]", *evals, f"parallel={layout}", "--json").json
    last = read_metrics(run)[-1]
    assert metrics == pytest.approx({key: last[key] for key in last if key.startswith(("piqa/", "perplexity/"))}, 1e-5)


def test_bad_requests_exit_2(lmexp, run):
    (lmexp.folder / "bad.jsonl").write_text(json.dumps(PIQA[0]) + "\n\n{'goal'\n")
    refusal = lmexp("eval", run, "eval=piqa", "eval.piqa.path=bad.jsonl", "--json", status=2)
    assert "bad.jsonl:3: this is not valid JSON" in refusal.stderr
    assert refusal.stdout == ""
    assert "nothing to score" in lmexp("eval", run, "eval=none", status=2).stderr


@pytest.mark.full
def test_a_hugging_face_folder_is_scored_at_its_own_length(lmexp, folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    from lmexp.data import Bytes

    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=257, max_position_embeddings=2000, initializer_range=0.3, **shape)
    model = LlamaForCausalLM(config).eval()
    model.save_pretrained(lmexp.folder / "model")
    Bytes().save(lmexp.folder / "model")

    ids = torch.tensor([list(TEXT.encode())])
    printed = lmexp("eval", "model", "eval=perplexity", f"eval.perplexity.path={folder}/text.txt").stdout
    metrics = dict(line.split() for line in printed.splitlines())
    assert float(metrics["perplexity/value"]) == pytest.approx(math.exp(model(ids, labels=ids).loss.item()), 1e-4)
    assert metrics["perplexity/tokens"] == f"{len(TEXT) - 1:,}"


@pytest.mark.parametrize("streaming", [False, True])
def test_changed_validation_data_is_scored_only_if_it_is_named(lmexp, small, streaming):
    documents = write_documents(lmexp.folder / "own.jsonl")
    data = [f"data.path={documents}", f"data.streaming={streaming}", *["data.val_documents=8"] * streaming]
    lmexp(*small, *data, "train.steps=1", "run.dir=run")
    assert "has changed" not in lmexp("eval", "run").stderr
    write_documents(documents, seed=1)
    assert "validation data has changed" in lmexp("eval", "run", status=2).stderr
    assert "step_1: loss in windows of 16 tokens" in lmexp("eval", "run", data[0]).stderr


def test_a_run_of_one_epoch_is_scored_without_its_data(folder, tmp_path):
    other = write_documents(tmp_path / "other.jsonl")
    settings = [each for each in TINY if not each.startswith("train.steps")]
    data = [f"data.path={other}", f"data.val_path={folder}/text.txt"]
    run = api.train(*settings, *data, "train.epochs=1", f"run.dir={tmp_path}/run").path
    assert 0 <= api.evaluate(run, "eval=piqa", f"eval.piqa.path={folder}/piqa.jsonl")["piqa/acc"] <= 1
    with pytest.raises(UserError, match=r"validates on .*text.txt, whatever data.path is.* set data.val_path"):
        api.evaluate(run, f"data.path={other}")
