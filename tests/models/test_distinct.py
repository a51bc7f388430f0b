import pytest
import torch
from torch.nn import functional

from lmexp.contracts import IGNORED
from lmexp.models import MLP, generate_texts
from lmexp.models.kernels.distinct import DistinctTokens, distinct_tokens
from tests.models.helpers import SHAPES, Numbers, decoder

SYSTEM = [7, 8, 9, 10, 11, 12]
ROWS = [
    [[*SYSTEM, 20, 21, 22], [*SYSTEM, 20, 21, 23, 24], [*SYSTEM, 30, 21, 22]],  # the last ends like the first
    [[8, 9, 10], [*SYSTEM, 20, 21, 22], SYSTEM[:3]],
]
LENGTH = 32
WINDOWED = {"sliding_window": 3, "full_attention_layers": 2, "sliding_rotary_base": 50.0}


def batch():
    """Ids, positions and targets. Padding is at position 0, as the loader has it."""

    def padded(values, fill):
        return values + [fill] * (LENGTH - len(values))

    parts = (lambda ids: ids, 0), (lambda ids: range(len(ids)), 0), (lambda ids: [*ids[1:], IGNORED], IGNORED)
    return [
        torch.tensor([padded([each for ids in row for each in part(ids)], fill) for row in ROWS])
        for part, fill in parts
    ]


def merging(**options):
    """With the shapes that its first block is given."""
    model, shapes = decoder(seq_len=LENGTH, **options).train(), []
    model.may_merge_tokens = True
    model.blocks["0"].register_forward_pre_hook(lambda block, inputs: shapes.append(tuple(inputs[0].shape[:2])))
    return model, shapes


def test_only_tokens_that_end_the_same_prefix_are_merged():
    ids, positions, _ = batch()
    prefixes = [
        tuple(row[place - position : place + 1])
        for row, places in zip(ids.tolist(), positions.tolist(), strict=True)
        for place, position in enumerate(places)
    ]
    distinct = distinct_tokens(ids, positions)
    owners = distinct.owners.flatten().tolist()
    assert len(set(owners)) == len(set(prefixes)) == len(set(zip(owners, prefixes, strict=True))) == 18
    assert torch.equal(distinct.spread(distinct.of(ids)), ids)


def test_rows_with_little_in_common_stay_as_they_are():
    assert distinct_tokens(torch.arange(64).view(2, 32), torch.arange(32)[None]) is None


@pytest.mark.parametrize("options", [*SHAPES.values(), WINDOWED], ids=[*SHAPES, "windowed"])
def test_the_loss_and_gradients_are_those_of_each_document_alone(options):
    (model, shapes), (ids, positions, targets) = merging(**options), batch()
    loss = model(ids, positions, targets)
    assert shapes == [(1, 24)]
    documents = [torch.tensor(each) for row in ROWS for each in row]
    expected = sum(functional.cross_entropy(model(each[None])[0, :-1], each[1:], reduction="sum") for each in documents)
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    gradients = (torch.autograd.grad(each, list(model.parameters())) for each in (loss, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [{"dropout": 0.1}, {"attention_dropout": 0.1}, {"mlp": MLP}])
def test_tokens_stay_apart_where_their_states_may_differ(options):
    model, shapes = merging(**options)
    model(*batch())
    assert shapes == [(2, LENGTH)]


def test_the_gradients_of_many_copies_add_up_in_16_bits():
    token = torch.ones(1, 1, 1, dtype=torch.bfloat16, requires_grad=True)
    DistinctTokens(torch.tensor([0]), torch.zeros(4, 256, dtype=torch.int64)).spread(token).sum().backward()
    assert token.grad.item() == 1024  # one by one, bf16 stops at 256


@pytest.mark.parametrize("options", [{}, WINDOWED], ids=["full", "windowed"])
def test_prompts_are_merged_and_replies_are_not(options):
    model, shapes = merging(**options)
    prompts = [*ROWS[0], *ROWS[0], SYSTEM[:3], [0, 5], [0]]
    together = generate_texts(model, Numbers(), prompts, max_tokens=4, temperature=0)
    assert shapes == [(1, 16), *[(len(prompts), 1)] * 3]
    assert together == [generate_texts(model, Numbers(), [each], max_tokens=4, temperature=0)[0] for each in prompts]
