import shutil

import pytest
import torch
from torch.nn import functional

from lmexp.config import compose
from lmexp.errors import UserError
from lmexp.run import Run
from tests.harness import read_metrics
from tests.tuning.support import assert_same_update, saved_model, stock, write_lines

RECORDING = """
import torch
from lmexp.objectives import Distill

class Recording(Distill):
    def count(self, batch):
        torch.save((batch.input_ids, batch.targets), "rows.pt")
        return super().count(batch)
"""


@pytest.mark.full
@pytest.mark.parametrize(("direction", "kind"), [("forward", "llama"), ("reverse", "llama"), ("forward", "gemma2")])
def test_a_step_is_that_of_trls_divergence(lmexp, hub, base, text, direction, kind):
    from trl.experimental.gkd import GKDTrainer

    teacher = saved_model(lmexp.folder / "teacher", kind, hidden_size=48, num_hidden_layers=1, vocab_size=264)
    objective = ["objective=distill", "objective.teacher=teacher", f"objective.direction={direction}"]
    experiment = [*hub, *text, "data.isolate_documents=false", "train.steps=1"]
    lmexp(*experiment, *objective, "objective.weight=0.7", "objective.temperature=2", "run.dir=run")
    lmexp("export", "run", "out")

    rows = lmexp("data", *experiment, "--json").json["rows"]
    ids, targets = (torch.tensor([row[key] for row in rows]) for key in ("input_ids", "targets"))
    student, tokens = stock(base), 259
    logits = student(ids).logits
    options = {"labels": targets, "beta": float(direction == "reverse"), "temperature": 2.0}
    kl = GKDTrainer.generalized_jsd_loss(logits[..., :tokens], teacher(ids).logits[..., :tokens].detach(), **options)
    (0.3 * functional.cross_entropy(logits.mT, targets) + 0.7 * 4 * kl).backward()
    torch.optim.SGD(student.parameters(), 0.05).step()
    assert_same_update(stock(lmexp.folder / "out"), student, stock(base))
    assert read_metrics(lmexp.folder / "run", "train/kl") == pytest.approx([kl.item()], rel=1e-5)


@pytest.mark.full
def test_on_policy_is_the_reverse_divergence_on_the_students_own_replies(lmexp, hub, base):
    from trl.experimental.gkd import GKDTrainer

    teacher = saved_model(lmexp.folder / "teacher", hidden_size=48, num_hidden_layers=1)
    (lmexp.folder / "mine.py").write_text(RECORDING)
    prompts = write_lines(lmexp.folder / "prompts.jsonl", [{"prompt": "one"}, {"prompt": "and two"}])
    objective = ["objective=distill", "objective.teacher=teacher", "objective.on_policy=true"]
    data = ["data=prompts", f"data.path={prompts}", "data.val_fraction=0", "train.batch_size=2", "train.steps=1"]
    experiment = [*hub, *objective, "objective.max_new_tokens=9", *data]
    lmexp("--config-dir", ".", *experiment, "objective._target_=mine.Recording", "run.dir=run")
    lmexp("export", "run", "out")
    (ids, targets), student = torch.load(lmexp.folder / "rows.pt"), stock(base)
    assert sorted((targets >= 0).int().argmax(dim=1).tolist()) == [2, 6]  # each prompt's last token
    logits = (each(ids).logits[..., :259] for each in (student, teacher))
    GKDTrainer.generalized_jsd_loss(*logits, labels=targets, beta=1.0).backward()
    torch.optim.SGD(student.parameters(), 0.05).step()
    assert_same_update(stock(lmexp.folder / "out"), student, stock(base))
    assert "set weight=1" in lmexp("plan", *experiment, "objective.weight=0.5", status=2).stderr


@pytest.mark.full
def test_a_run_teaches_and_a_changed_teacher_is_refused(lmexp, small, hub, text):
    lmexp(*small, "train.steps=2", "run.dir=teacher")
    lmexp(*small, "model.width=16", "objective=distill", "objective.teacher=teacher", "train.steps=2", "run.dir=pupil")
    assert "teacher/checkpoints/step_2" in (lmexp.folder / "pupil" / "config.yaml").read_text()

    saved_model(lmexp.folder / "other")
    lmexp(
        *hub, *text, "objective=distill", "objective.teacher=other", "train.steps=2", "train.stop_at=1", "run.dir=run"
    )
    assert read_metrics(lmexp.folder / "run", "train/kl")[0] < 1e-6  # it is the student's twin
    saved_model(lmexp.folder / "other", initializer_range=0.1)
    shutil.rmtree(lmexp.folder / "run" / "kept")
    assert "The teacher has other weights" in lmexp("resume", "run", status=2).stderr


def test_no_whole_logits_are_kept_for_the_backward_pass(monkeypatch):
    from lmexp.models.logits import Logits

    monkeypatch.setattr("lmexp.models.kernels.loss.CHUNK_LOGITS_ON_CPU", 8 * 1000)
    head, hidden, kept = torch.nn.Linear(4, 1000), torch.randn(2, 32, 4, requires_grad=True), []
    targets = torch.arange(64).view(2, 32).masked_fill(hidden[..., 0] > 1, -100)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.numel()) or each, lambda each: each):
        ours = Logits(hidden, head, targets, 1000).log_probabilities()
    assert max(kept) < 1000
    torch.testing.assert_close(ours, -functional.cross_entropy(head(hidden).mT, targets, reduction="none"))


@pytest.mark.parametrize(
    ("kind", "options", "overrides", "message"),
    [
        ("llama", {}, "tokenizer=bytes", "another tokenizer than this run.*tokenizer=hf tokenizer.name="),
        ("llama", {"num_hidden_layers": 1}, "parallel=pipeline", "fewer layers than the pipeline has stages"),
        ("llama", {"num_key_value_heads": 1}, "parallel=tp", "kv_heads"),
        ("gemma2", {}, "parallel=tp", "cannot be split"),
        ("gpt2", {"max_position_embeddings": 8}, "", "context"),
    ],
)
def test_a_teacher_that_cannot_teach_is_refused(tmp_path, hub, text, kind, options, overrides, message):
    saved_model(tmp_path, kind, **options)
    with pytest.raises(UserError, match=f"The teacher {tmp_path}: .*{message}"):
        Run(compose([*hub, *text, "objective=distill", f"objective.teacher={tmp_path}", *overrides.split()])).check()


def test_a_new_student_takes_its_teachers_tokenizer(base, small):
    run = Run(compose(["experiment=distill", *small, f"objective.teacher={base}"]))
    run.check()
    assert run.model.vocab_size == run.tokenizer.vocab_size == 259
