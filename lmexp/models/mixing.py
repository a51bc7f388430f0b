"""How a decoder's tokens meet. If only through its context, then a cache and context parallelism are exact."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lmexp.errors import UserError
from lmexp.models.cache import Cache
from lmexp.models.context import Context
from lmexp.models.decoder import Decoder
from lmexp.models.meta import without_chance

TOLERANCE = 1e-4  # of the largest value
CACHED_ROW, CACHED_STEPS, PADDING = 96, 4, 5  # tokens
RAISES = "it raises"


class Mixing(NamedTuple):
    why_not: str | None = None  # what goes wrong if the model is given only some of a row's tokens
    looks_back: bool = False  # whether it calls `previous` or `state`, so that padding may only come first
    has_state: bool = False


@torch.no_grad()
def while_generating(model: Decoder, length: int, device: torch.device) -> Mixing:
    why_not, calls = _in_slices(model, length, 1, device)
    if "state" in calls:  # which only a real cache can show to be right
        why_not = _with_cache(model, min(max(length, PADDING + CACHED_STEPS + 1), CACHED_ROW), device)
    return Mixing(why_not, bool(calls), "state" in calls)


@torch.no_grad()
def why_not_sliced(model: Decoder, length: int, device: torch.device) -> str | None:
    why_not, calls = _in_slices(model, length, 1, device)
    if why_not and why_not.startswith(RAISES):  # as code does that works in chunks
        why_not, _ = _in_slices(model, length - length % 2, length // 2, device)
    return "it has a state that runs along the row" if why_not and "state" in calls else why_not


def _in_slices(model: Decoder, length: int, size: int, device: torch.device) -> tuple[str | None, set[str]]:
    """Runs a row whole, and then as slices of `size` tokens, with attention taken out. Also what else it calls.

    The slices are the rows of one pass, so every product keeps its shape, and its rounding.
    """
    if model.has_own_forward:
        return "it has a forward of its own", set()
    ids, targets = torch.randint(model.vocab_size, (2, 1, length), generator=torch.Generator().manual_seed(0))
    places, calls = torch.arange(length)[None], set[str]()
    positions = places.where(places < length * 3 // 4, places - length * 3 // 4) if model.training else places

    def values_of(size: int) -> list[tuple[str, Tensor]]:
        given = [each.view(-1, size).to(device) for each in (ids, positions, targets)]
        no_mask: Any = SimpleNamespace(length=1, positions=None)
        context = _WithoutAttention(*given, slices=no_mask, loss_scale=0.0 if model.training else None)
        context.given, context.calls = [], calls
        with without_chance():
            features = model.features(context.input_ids, context)
        values = [(f"the value {name!r}", each) for name, each in context.reported]
        return [(name, each.flatten(0, 1)) for name, each in [*context.given, *values, ("its output", features)]]

    whole = values_of(length)
    try:
        sliced = values_of(size)
    except Exception as error:  # it ran on the whole row, so this is the answer, and no fault
        return f"{RAISES} {error!r:.200}", calls
    if [(name, each.shape) for name, each in sliced] != [(name, each.shape) for name, each in whole]:
        return "it makes other calls", calls
    changed = (f"{name} changes" for (name, a), (_, b) in zip(whole, sliced, strict=True) if differ(a, b))
    return next(changed, None), calls


class _WithoutAttention(Context):
    """Its rows are the slices of one. Each token gets its own value back, and what `attend` is given is kept."""

    given: list[tuple[str, Tensor]]
    calls: set[str]

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0, scale: float | None = None, score_mod: Any = None
    ) -> Tensor:
        shape = self.input_ids.shape
        if shape[0] > 1 and any((each.size(0), each.size(2)) != shape for each in (q, k, v)):
            raise UserError("context.attend is given other tokens than the row's.")
        given = [q * (scale or 1), k, v]
        if score_mod and q.size(2) == shape[1]:
            heads, positions = torch.arange(q.size(1), device=q.device)[:, None, None], self.positions[:, None, :, None]
            given.append(score_mod(q[..., :1].float(), heads[None], positions, positions // 2))
        self.given += [("what context.attend is given", each.transpose(1, 2)) for each in given]
        values = v.repeat_interleave(q.size(1) // v.size(1), dim=1)
        return values if v.size(2) == q.size(2) else values.new_zeros(*q.shape[:3], v.size(3))

    def previous(self, values: Tensor, n: int = 1) -> Tensor:
        self.calls.add("previous")
        whole = Context(self.input_ids.view(1, -1), self.positions.view(1, -1))
        return whole.previous(values.flatten(0, 1)[None], n).view_as(values)

    def state(self, part: nn.Module) -> None:
        self.calls.add("state")

    def row_sums(self, values: Tensor) -> Tensor:
        return values.detach().sum(dim=(0, 1), keepdim=True).expand(len(values), 1, -1)


def _with_cache(model: Decoder, length: int, device: torch.device) -> str | None:
    """Continues two rows, of which one is padded, and compares them with whole passes."""
    ids = torch.randint(model.vocab_size, (2, length), generator=torch.Generator().manual_seed(0)).to(device)
    places = torch.arange(length, device=device) - torch.tensor([[0], [PADDING]], device=device)
    cache, found = Cache(device), []
    with without_chance():
        rows = [ids[:1], ids[1:, PADDING:]]
        expected = torch.cat([model.features(row, Context(row))[0] for row in rows])
        try:
            sizes = [length - CACHED_STEPS, *[1] * CACHED_STEPS]
            for new, at in zip(ids.split(sizes, dim=1), places.split(sizes, dim=1), strict=True):
                cache.make_room(*at.shape)
                cache.add(at >= 0)
                found.append(model.features(new, Context(new, at.clamp(min=0), cache=cache)))
        except Exception as error:  # it ran without the cache, so this is the answer, and no fault
            return f"{RAISES} {error!r:.200}"
    tolerance = max(10 * TOLERANCE, 4 * torch.finfo(expected.dtype).eps)  # a recurrence may sum in another order
    is_wrong = differ(torch.cat(found, dim=1)[places >= 0], expected, tolerance)
    return "its state gives another output" if is_wrong else None


def differ(ours: Tensor, theirs: Tensor, tolerance: float = TOLERANCE) -> bool:
    """Made-up weights may overflow, so only the finite values count."""
    finite = ours.isfinite() & theirs.isfinite()
    ours, theirs = ours.float().where(finite, 0), theirs.float().where(finite, 0)
    return bool(finite.any() and (ours - theirs).abs().max() > tolerance * theirs.abs().max())
