"""An objective gives plain torch's loss and gradients, by each of the ways to the logits."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from lmexp.contracts import IGNORED, Batch
from lmexp.errors import UserError
from lmexp.models import Decoder, hugging_face, materialise, meta_parameters, starting_weights
from lmexp.models.kernels import loss
from lmexp.objectives import CrossEntropy
from lmexp.objectives.base import as_objective
from lmexp.parallel.train_module import TrainModule
from lmexp.verify.losses import try_objective
from tests.experiments import SGD
from tests.harness import read_metrics

VOCABULARY = 37
SHAPE = {"vocab_size": VOCABULARY, "width": 16, "layers": 1, "heads": 2, "init_std": 0.3}
NEOX = {"model_type": "gpt_neox", "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


class Capped(Decoder):
    def forward(self, inputs, positions=None, targets=None, per_row=False):
        logits = super().forward(inputs, positions).tanh()
        return logits if targets is None else functional.cross_entropy(logits.mT, targets, reduction="sum")


def with_plain_head():
    model = Decoder(**SHAPE)
    model.head.output = nn.Linear(16, VOCABULARY)
    return model


MODELS = {
    "fused": lambda: Decoder(**SHAPE),
    "plain_head": with_plain_head,
    "wrapped": lambda: hugging_face("", False, config=NEOX | {"vocab_size": VOCABULARY, "intermediate_size": 8}),
    "own_forward": lambda: Capped(**SHAPE),
}


class Watched(CrossEntropy):
    def token_losses(self, logits, targets):
        assert logits.dtype == torch.float32 and len(logits) <= 8 and targets.min() >= 0
        return super().token_losses(logits, targets)


@pytest.mark.parametrize("kind", MODELS)
def test_z_loss_equals_plain_torch(monkeypatch, kind):
    monkeypatch.setattr(loss, "CHUNK_LOGITS_ON_CPU", 8 * VOCABULARY)
    monkeypatch.setattr(loss, "TILE_LOGITS_ON_CPU", 3 * VOCABULARY)
    with meta_parameters():
        model = MODELS[kind]()
    materialise(model, starting_weights(model, 0))
    ids, targets = torch.randint(VOCABULARY, (2, 3, 11), generator=torch.Generator().manual_seed(0))
    targets[ids % 3 == 0] = IGNORED
    logits, labels = model(ids)[targets != IGNORED], targets[targets != IGNORED]
    terms = {"cross_entropy": functional.cross_entropy(logits, labels, reduction="sum")}
    terms["z_loss"] = 0.1 * logits.exp().sum(1).log().square().sum()
    expected = torch.autograd.grad(0.5 * sum(terms.values()), list(model.parameters()))

    step = TrainModule(model, Watched(z_loss=0.1), torch.autocast("cpu", enabled=False))
    step.start_step(0.5)
    step(ids, Batch(ids, targets, None, 0)).backward()
    torch.testing.assert_close([weight.grad for weight in model.parameters()], list(expected))
    logged = {f"train/{name}": [each] for name, each in (terms | {"loss": sum(terms.values())}).items()}
    torch.testing.assert_close(dict(step.sums), logged)
    torch.testing.assert_close(model(ids, None, targets, per_row=True).sum(), terms["cross_entropy"])


def returning(function):
    return type("Mine", (), {"token_losses": lambda self, logits, targets: function(logits, targets)})()


class Learned(CrossEntropy):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (object(), "needs a method token_losses"),
        (returning(lambda logits, targets: logits[:, 0]), "must return a dictionary"),
        (returning(lambda logits, targets: {"loss": functional.cross_entropy(logits, targets)}), "take no mean"),
        (returning(lambda logits, targets: {"loss": logits[:, 0].detach()}), "has no gradient"),
        (returning(lambda logits, targets: {"loss": logits[:, 0], "lr": targets}), "logs train/lr itself"),
        (Learned(), "nothing would train"),
    ],
)
def test_a_wrong_objective_is_refused(wrong, message):
    with pytest.raises(UserError, match=message):
        try_objective(as_objective(wrong), VOCABULARY, 16)


@pytest.mark.full
def test_z_loss_is_logged_in_its_parts_and_leaves_validation_alone(lmexp, small):
    for name, z_loss in (("plain", 0), ("z", 0.01)):
        lmexp(*small, *SGD, "optimizer.lr=0", "train.steps=1", f"objective.z_loss={z_loss}", f"run.dir={name}")
    (plain,), (with_z,) = (read_metrics(lmexp.folder / name) for name in ("plain", "z"))
    assert with_z["train/cross_entropy"] == pytest.approx(plain["train/loss"], rel=1e-6)
    assert with_z["train/loss"] == pytest.approx(plain["train/loss"] + with_z["train/z_loss"], rel=1e-6)
    assert with_z["train/z_loss"] == pytest.approx(0.01 * plain["train/loss"] ** 2, rel=0.05)
    assert with_z["train/perplexity"] == pytest.approx(plain["train/perplexity"], rel=1e-5)
    assert with_z["val/loss"] == plain["val/loss"] and "train/z_loss" not in plain
