import json
import math

import numpy as np
import pytest
from scipy import stats

from lmexp.data import Bytes
from lmexp.errors import UserError
from lmexp.evals import ArcEasy, HellaSwag, Perplexity, Piqa

HELLASWAG = {
    "activity_label": "Tea",
    "ctx_a": "[header] How to brew [title] Boil water",
    "ctx_b": "then YOU",
    "endings": [" pour [step] it. ", "wait."],
    "label": "1",
}
ARC = {"question": "Why?", "choices": {"text": ["so", "no", "go"], "label": ["1", "2", "3"]}, "answerKey": "3"}
PIQA = {"goal": "Dry it", "sol1": "sun", "sol2": "rain", "label": 0}


def build(task, path, seq_len=256, **options):
    return task(Bytes(), None, seq_len, path, **options)


def texts(task):
    """What each row shows the model, and what it scores."""
    decode = Bytes().decode
    return [(decode(row.input_ids.tolist()), decode(row.targets[row.targets >= 0].tolist())) for row in task.rows]


@pytest.mark.parametrize(
    ("task", "row", "context", "choices", "answer"),
    [
        (HellaSwag, HELLASWAG, "Tea: How to brew. Boil water Then you", [" pour it.", " wait."], 1),
        (HellaSwag, HELLASWAG | {"ctx_b": ""}, "Tea: How to brew. Boil water", [" pour it.", " wait."], 1),
        (ArcEasy, ARC, "Question: Why?\nAnswer:", [" so", " no", " go"], 2),
        (ArcEasy, ARC | {"answerKey": 2}, "Question: Why?\nAnswer:", [" so", " no", " go"], 1),
        (Piqa, PIQA, "Question: Dry it\nAnswer:", [" sun", " rain"], 0),
    ],
)
def test_prompts(write_rows, task, row, context, choices, answer):
    built = build(task, write_rows(row))
    assert texts(built) == [(context + choice[:-1], choice) for choice in choices]
    assert built.questions[0].answer == answer


def test_a_long_context_is_cut_from_the_left(write_rows):
    assert texts(build(Piqa, write_rows(PIQA), seq_len=6)) == [("er: su", " sun"), ("r: rai", " rain")]


def test_a_choice_longer_than_the_window_is_scored_whole(write_rows, one_nat_each):
    task = build(Piqa, write_rows(PIQA | {"sol1": "x" * 20}, PIQA), seq_len=6)
    assert max(row.tokens for row in task.rows) == 6
    assert np.array(task.log_likelihoods(one_nat_each)).tolist() == [[-21, -5], [-4, -5]]


def test_accuracies_and_their_standard_errors(write_rows, one_nat_each):
    # With its space, "sun" costs 4 in all and 4/3 per character, and "rain" 5 and 5/4.
    path = write_rows(PIQA, PIQA, PIQA | {"label": 1}, PIQA | {"label": 1})
    assert build(Piqa, path, limit=3)(one_nat_each) == pytest.approx(
        {
            "piqa/acc": 2 / 3,
            "piqa/acc_stderr": stats.sem([1, 1, 0]),
            "piqa/acc_norm": 1 / 3,
            "piqa/acc_norm_stderr": stats.sem([0, 0, 1]),
            "piqa/rows": 3,
        }
    )


def test_each_answer_can_be_saved(write_rows, one_nat_each, tmp_path):
    build(Piqa, write_rows(PIQA), answers_file=str(tmp_path / "out.jsonl"))(one_nat_each)
    saved = json.loads((tmp_path / "out.jsonl").read_text())
    assert saved == {"answer": 0, "choice": 0, "choice_norm": 1, "log_likelihoods": [-4, -5]}
    with pytest.raises(UserError, match="answers_file"):
        build(Piqa, write_rows(PIQA), answers_file=str(tmp_path / "absent" / "out.jsonl"))


def test_a_model_that_gives_nan_has_no_accuracy(write_rows):
    assert math.isnan(build(Piqa, write_rows(PIQA))(lambda rows: np.full(len(rows), np.nan))["piqa/acc"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a [1], b.jsonl", "\ufeff\r\n" + json.dumps(PIQA | {"note": None}) + "\r\n\r\n"),
        ("array.json", json.dumps([PIQA], indent=2)),
        ("sheet.csv", "Goal;Sol1;Sol2;Label\r\nDry it;sun;rain;0"),
    ],
)
def test_files_as_people_save_them_give_the_clean_files_questions(write_rows, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert build(Piqa, str(tmp_path / name)).questions == build(Piqa, write_rows(PIQA)).questions


@pytest.mark.parametrize(
    ("task", "good", "change", "cause"),
    [
        (HellaSwag, HELLASWAG, {"label": ""}, "label is ''"),
        (HellaSwag, HELLASWAG, {"label": 2}, "label is 2, and must be from 0 to 1"),
        (HellaSwag, HELLASWAG, {"endings": ["a", None]}, "endings.1 is None"),
        (ArcEasy, ARC, {"answerKey": "A"}, "answerKey 'A' must be exactly one of"),
        (ArcEasy, ARC, {"choices": {"text": ["a", "b"], "label": ["3"]}}, "choices has 2 texts and 1 labels"),
        (Piqa, PIQA, {"label": -1}, "label is -1"),
        (Piqa, PIQA, {"goal": " "}, "the question is empty"),
        (Piqa, PIQA, {"sol1": "", "sol2": ""}, "every choice is empty"),
        (Piqa, PIQA, {"goal": "\ud83d"}, ".*(surrogate|unicode)"),
    ],
)
def test_a_malformed_row_is_named_with_its_line(write_rows, task, good, change, cause):
    with pytest.raises(UserError, match=f"rows.jsonl:2: {cause}"):
        build(task, write_rows(good, good | change))


def test_an_empty_file_or_another_tasks_file_is_refused(write_rows):
    with pytest.raises(UserError, match=r"holds no rows: set eval\.piqa\.path"):
        build(Piqa, write_rows())
    with pytest.raises(UserError, match=r"no column 'goal', only: 'question'"):
        build(Piqa, write_rows(ARC))


@pytest.mark.parametrize(
    ("task", "row", "asked"),
    [
        (HellaSwag, HELLASWAG, ("Rowan/hellaswag", None, "validation")),
        (ArcEasy, ARC, ("allenai/ai2_arc", "ARC-Easy", "test")),
        (Piqa, PIQA, ("baber/piqa", None, "validation")),
        (Perplexity, {"text": "abc"}, ("Salesforce/wikitext", "wikitext-2-raw-v1", "test")),
    ],
)
def test_without_a_path_it_reads_the_split_that_is_published(write_rows, monkeypatch, task, row, asked):
    def hub_files(name, key, split, subset, *_):
        assert (name, subset, split) == asked
        return [write_rows(row)]

    monkeypatch.setattr("lmexp.data.io.finding.hub_files", hub_files)
    assert len(build(task, None).rows) > 0


UNLABELLED = {key: value for key, value in PIQA.items() if key != "label"}


@pytest.mark.parametrize("content", ["1\n0\n1\n", "\ufeff1\r\n 0 \r\n\r\n1"])
def test_labels_may_be_in_a_file_of_their_own(write_rows, tmp_path, content):
    (tmp_path / "labels.lst").write_bytes(content.encode())
    task = build(Piqa, write_rows(*[UNLABELLED] * 3), labels=str(tmp_path / "labels.lst"), limit=2)
    assert [question.answer for question in task.questions] == [1, 0]
    with pytest.raises(UserError, match="`labels`"):
        build(Piqa, write_rows(UNLABELLED))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("0", "1 labels for 2 questions"),
        ("0\n1\n0", "3 labels for 2 questions"),
        ("label\n0\n1", "labels.lst:1: 'label' is no label"),
        ("2\n1", "labels.lst:1: label is 2"),
    ],
)
def test_labels_that_do_not_fit_the_questions_are_refused(write_rows, tmp_path, content, cause):
    (tmp_path / "labels.lst").write_text(content)
    with pytest.raises(UserError, match=cause):
        build(Piqa, write_rows(UNLABELLED, UNLABELLED), labels=str(tmp_path / "labels.lst"), limit=1)
