"""Each idea of the gallery computes what its definition says, in training and while generating."""

import ast
import importlib
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from lmexp.config import compose
from lmexp.contracts import IGNORED, Row
from lmexp.data import collate
from lmexp.models import generate_texts
from lmexp.parallel.train_module import TrainModule
from lmexp.run import Run
from tests.ideas import plain
from tests.ideas.helpers import IDEAS
from tests.models.helpers import Numbers, token_ids, uneven_targets

ATTENTIONS = ("value_residual", "value_embeddings", "short_convolution", "delta_net", "latent_attention")
EXPERIMENTS = ("skips", "bigram_table", "alibi", "looped", "hyper_connections", "masked_diffusion")
OVERRIDES = {
    **{name: f"model/attention={name}" for name in ATTENTIONS},
    **{name: f"experiment={name}" for name in EXPERIMENTS},
    "smear": "model/embedding=smear",
    "logit_cap": "model.logit_cap=15",
    "multi_token": "objective=multi_token",
}
DOCUMENTS = [[5, 1, 10], [16], [2, 9, 5]]  # their lengths, row by row


def built(small, idea):
    """The model and the objective, with weights far from any start at which an idea has no effect."""
    run = Run(compose([*small, "model.layers=4", OVERRIDES[idea]], [str(IDEAS)]))
    model, generator = run.spec.model.to_empty(device="cpu"), torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        is_gain = (weight.ndim == 1 and not name.endswith("bias")) or "connections" in name
        weight.data = 0.2 * torch.randn(weight.shape, generator=generator) + 0.7 * is_gain
    return model, run.objective


def packed_rows():
    positions = [np.concatenate([np.arange(length) for length in row]) for row in DOCUMENTS]
    ids = token_ids(rows=3)
    return [Row(*each, 16) for each in zip(ids.numpy(), uneven_targets(ids).numpy(), positions, strict=True)]


def plain_losses(weights, rows, idea):
    """Of each row."""
    documents = [
        zip(torch.tensor(row.input_ids).split(lengths), torch.tensor(row.targets).split(lengths), strict=True)
        for row, lengths in zip(rows, DOCUMENTS, strict=True)
    ]
    return torch.stack([sum(plain.loss(weights, *each, idea) for each in row) for row in documents])


@pytest.mark.parametrize("idea", OVERRIDES)
def test_loss_and_gradients_are_those_of_plain_torch(small, idea):
    (model, objective), rows, given = built(small, idea), packed_rows(), {}
    if idea == "masked_diffusion":
        rows, drawn = zip(*objective.changed_alike(rows), strict=True)
        given = {"rate": torch.tensor([each["rate"] for each in drawn])}
    batch, weights = collate(rows, isolated=True), dict(model.named_parameters())
    ours = TrainModule(model, objective, nullcontext())(batch.input_ids, batch, given)
    theirs = (plain_losses(weights, rows, idea) / given.get("rate", 1)).sum()
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)
    gradients = (torch.autograd.grad(loss, list(weights.values())) for loss in (ours, theirs))
    for name, found, expected in zip(weights, *gradients, strict=True):
        assert found.dist(expected) <= 2e-4 * max(expected.norm(), 0.1), name


def test_masked_diffusion_masks_at_the_rate_that_it_draws_and_counts_every_token(small):
    _, objective = built(small, "masked_diffusion")
    ids = np.arange(4000) % 256
    changed = objective.changed_alike([Row(ids, np.roll(ids, -1), np.arange(4000), 4000)] * 20)
    for row, given in changed:
        masked = row.input_ids == 257
        assert masked.mean() == pytest.approx(given["rate"], abs=0.03)
        assert (row.targets == np.where(masked, ids, IGNORED)).all() and (row.input_ids == ids)[~masked].all()
    rates = [given["rate"] for _, given in changed]
    assert min(rates) < 0.2 and max(rates) > 0.8
    assert objective.count(collate([row for row, _ in changed], isolated=False)) == 20 * 4000


@pytest.mark.full
@pytest.mark.parametrize("shared", [0, 4])
@pytest.mark.parametrize("idea", [each for each in OVERRIDES if each != "masked_diffusion"])
@torch.no_grad()
def test_a_token_at_a_time_gives_the_text_of_whole_passes(small, idea, shared):
    model, _ = built(small, idea)
    weights, (start, *ends) = dict(model.named_parameters()), token_ids(rows=4).tolist()
    prompts = [start[:shared] + end[:length] for end, length in zip(ends, (7, 1, 3), strict=True)]
    replies = [[] for _ in prompts]
    for prompt, reply in zip(prompts, replies, strict=True):
        for _ in range(5):
            reply.append(int(plain.logits(weights, torch.tensor(prompt + reply), idea)[-1].argmax()))
    early = (token for reply in replies for token in reply[1:4])
    stop = next(token for token in early if any(token not in reply for reply in replies))  # not for every row
    shapes, features = [], model.head.features
    model.head.features = lambda hidden, context: shapes.append(hidden.shape[:2]) or features(hidden, context)
    texts = generate_texts(model, Numbers(stop_ids=(stop,)), prompts, max_tokens=5, temperature=0)
    assert texts == [Numbers().decode(reply[: [*reply, stop].index(stop)]) for reply in replies]
    assert [length for _, length in shapes[-4:]] == [1] * 4 and shapes[-1][0] < 3


@torch.no_grad()
def test_masked_diffusion_fills_in_one_token_for_each_whole_pass(small):
    model, _ = built(small, "masked_diffusion")
    weights, passes = dict(model.named_parameters()), []
    model.embedding.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0][0].clone()))
    text = generate_texts(model, Numbers(257), [[7, 8, 9]], max_tokens=5, temperature=0)[0]
    assert passes[0].tolist() == [7, 8, 9] + [257] * 5 and len(passes) == 5
    for before, after in zip(passes, [*passes[1:], torch.tensor([7, 8, 9, *map(int, text.split())])], strict=True):
        place = (before != after).nonzero().item()
        assert after[place] == plain.logits(weights, before, "masked_diffusion")[place, :257].argmax()


@pytest.mark.parametrize("file", sorted(IDEAS.glob("*.py")), ids=lambda file: file.stem)
def test_an_idea_is_a_short_file_that_imports_only_exported_names(file):
    assert len(file.read_text().splitlines()) <= 40
    for node in ast.walk(ast.parse(file.read_text())):
        names = {alias.name for alias in getattr(node, "names", ())}
        if isinstance(node, ast.Import):
            assert not any(name.startswith("lmexp.") for name in names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("lmexp"):
            assert node.module.count(".") <= 1 and names <= set(importlib.import_module(node.module).__all__)
