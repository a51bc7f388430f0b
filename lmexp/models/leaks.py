"""Whether a token's logits depend on tokens that it may not see. Such a model's loss is too good to be true."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lmexp.models.base import LanguageModel
from lmexp.models.meta import without_chance
from lmexp.models.weights import generator_for

TOLERANCE = 1e-4  # of the largest logit
MOST_REAL_PARAMETERS = 2**26
MASKING = -1e3  # a starting value below this hides a key, and training will not change that
ADVICE = (
    "Mix tokens only in an attention or a block, with context.attend, context.visible or context.positions. "
    "An MLP and a norm must treat each token alone."
)


def with_open_gates(model: LanguageModel, weight: Callable[[str], Tensor]) -> LanguageModel:
    """Gives the meta `model` weights that training might reach, so that nothing hides behind a zero.

    `weight` gives the starting values. A large model's matrices are overlapping views of one vector, to take no memory.
    """
    is_small = sum(each.numel() for each in model.parameters()) <= MOST_REAL_PARAMETERS
    made: dict[str, nn.Parameter] = {}
    for name, canonical in model.canonical_names().items():
        old = model.get_parameter(name)
        if canonical not in made and old.requires_grad:
            noise = torch.randn(old.numel() if is_small else sum(old.shape) + 1, generator=generator_for(0, name))
            is_matrix = sum(size > 1 for size in old.shape) > 1
            noise = noise * (old.numel() / len(old)) ** -0.5 if is_matrix else 1 + noise / 4
            value = noise.view(old.shape) if is_small else noise.as_strided(old.shape, [1] * old.ndim)
            if is_small and is_matrix:
                value = value.where((start := weight(name)) > MASKING, start)
            made[name] = nn.Parameter(value)
        elif canonical not in made:
            value = weight(name)
            made[name] = nn.Parameter(value if old.is_floating_point() else value.to(old.dtype), requires_grad=False)
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, made[canonical])
    return model


def confirmed(trial: Callable[[int], list[str]]) -> list[str]:
    """What a trial finds with each of three seeds. Now and then rounding alone sends a token to another expert."""
    found = trial(0)
    for seed in (1, 2):
        again = trial(seed) if found else []
        found = [each for each in found if each in again]
    return found


def find_leaks(model: LanguageModel, weight: Callable[[str], Tensor], seq_len: int, packed: bool) -> list[str]:
    """It uses up the meta `model`."""
    return leaks_in(with_open_gates(model, weight), seq_len, packed)


@torch.no_grad()
def leaks_in(model: LanguageModel, length: int, packed: bool) -> list[str]:
    """Changes some tokens, and looks at the logits of others. Each row is cut at another place."""
    cuts = torch.tensor([1, length // 3, length // 2, length - 1]).clamp(min=1)[:, None]
    place, row = torch.arange(length).repeat(len(cuts), 1), torch.arange(len(cuts))[:, None].expand(-1, length)
    later = {"later tokens": place >= cuts}
    # The positions that the rows are given, and the tokens that change.
    cases = [(place if model.needs_positions else None, later | {"other rows": row % 2 == 1})]
    if packed:
        start = cuts.roll(1)
        cases.append((place.where(place < start, place - start), later | {"other documents of a row": place < start}))
    buffers = {name: each.clone() for name, each in model.named_buffers()}

    def logits_of(ids: Tensor, positions: Tensor | None) -> Tensor:
        for name, first in buffers.items():  # a pass may leave its statistics in them
            if (now := model.get_buffer(name)).shape == first.shape and not now.equal(first):
                now.copy_(first)
        with without_chance():
            return model(ids, positions).float()

    def trial(seed: int) -> list[str]:
        ids = torch.randint(model.vocab_size, place.shape, generator=generator_for(seed, "ids"))
        others, found = (ids + 1) % model.vocab_size, []
        for training in (True, False):
            model.train(training)
            for positions, changes in cases:
                before = logits_of(ids, positions)
                moved = [
                    name
                    for name, at in changes.items()
                    if name not in found and differ(logits_of(others.where(at, ids), positions)[~at], before[~at])
                ]
                if moved and not differ(logits_of(ids, positions), before):  # or it has chance of its own
                    found += moved
        return found

    return confirmed(trial)


def differ(ours: Tensor, theirs: Tensor, tolerance: float = TOLERANCE) -> bool:
    """Made-up weights may overflow, so only the finite values count."""
    finite = ours.isfinite() & theirs.isfinite()
    ours, theirs = ours.float().where(finite, 0), theirs.float().where(finite, 0)
    return bool(finite.any() and (ours - theirs).abs().max() > tolerance * theirs.abs().max())
