"""Whether a decoder computes the same when tensor parallelism splits it. This plays each rank in turn.

A subclass inherits a plan, but may have added something that the split would silently change, such as a norm over the
MLP's inner features. Such a part runs whole on each rank.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lmexp.errors import UserError
from lmexp.models import Context, Decoder
from lmexp.models.layers import class_of
from lmexp.models.meta import without_chance
from lmexp.models.splitting import SplitPlan, block_plans, part_of, spans_heads, style_of

TOLERANCE = 1e-4  # of a tensor's norm; rounding in fp32 moves it by about 1e-6, unless its terms cancel
SMALL_PRIMES = (2, 3, 5, 7)


class Split(NamedTuple):
    ranks: int
    is_pipelined: bool = False  # then what is carried has to be whole


def parts_that_run_whole(model: Decoder, length: int, split: Split, device: torch.device) -> frozenset[str]:
    """By their paths. It uses up the model, which may be too narrow for the ranks and is then split among fewer."""
    plans = None
    for ranks in (split.ranks, *SMALL_PRIMES)[split.ranks == 1 :]:
        with suppress(UserError):  # the layout raises it for the real model, if it splits that
            plans = dict(zip(model.blocks, block_plans(model, ranks).values(), strict=True))
            break
    if plans is None:
        return frozenset(f"blocks.{name}{child}" for name, block in model.blocks.items() for child in _paths(block))
    # The parts of one class are split in all layers or in none, since they may hand split features on to each other.
    by_class: dict[type, SplitPlan] = defaultdict(dict)
    paths: dict[type, set[str]] = defaultdict(set)
    for name, plan in plans.items():
        for layer, style in plan.items():
            kind = class_of(model.get_submodule(part_of(name, layer)))
            by_class[kind][f"blocks.{name}.{layer}"] = style
            paths[kind].add(part_of(name, layer))
            if spans_heads(model.blocks[name], layer):  # the layout has a split form of this norm
                model.blocks[name].set_submodule(layer, nn.Identity())
    ids = torch.randint(model.vocab_size, (2, length), generator=torch.Generator().manual_seed(0)).to(device)
    trial = Trial(model.train(), ids, ranks, split.is_pipelined)

    def splits_exactly(kinds: Iterable[type]) -> bool:
        plan = {layer: style for kind in kinds for layer, style in by_class[kind].items()}
        return not plan or trial.splits_exactly(plan)

    if splits_exactly(by_class):
        return frozenset()
    kept = [kind for kind in by_class if splits_exactly([kind])]
    return frozenset().union(*(paths[kind] for kind in paths.keys() - set(kept if splits_exactly(kept) else ())))


@contextmanager
def carried_into_blocks(model: Decoder) -> Iterator[list[Tensor]]:
    """Collects it as a pass runs. By its end, the parts may have taken everything out."""
    carried: list[Tensor] = []
    with ExitStack() as hooks:
        for block in model.block_modules():
            hooks.enter_context(
                block.register_forward_pre_hook(lambda _, inputs: carried.extend(inputs[1].carry.values()))
            )
        yield carried


def _paths(block: nn.Module) -> list[str]:
    return ["", *(f".{name}" for name, _ in block.named_children())]


class Outcome(NamedTuple):
    whole: list[Tensor]  # what must be the same on every rank: outputs, and the gradients that nobody adds up
    partial: list[Tensor]  # what the ranks add up: the outputs of row layers, and then the gradients under `heads`


class Trial(NamedTuple):
    model: Decoder
    ids: Tensor
    ranks: int
    carries_whole: bool
    in_float64: bool = False

    def splits_exactly(self, plan: SplitPlan) -> bool:
        """A small gradient may be mostly rounding. A difference that goes away in float64 is no fault of the plan."""
        if self._agrees(plan):
            return True
        with suppress(Exception):  # code may insist on fp32, whose answer then stands
            return self._replace(in_float64=True)._agrees(plan)
        return False

    def _agrees(self, plan: SplitPlan) -> bool:
        unsplit = self._run(plan, 0, 1, None)
        try:
            trials = [self._run(plan, rank, self.ranks, unsplit.partial) for rank in range(self.ranks)]
            sums = [torch.stack(parts).sum(dim=0) for parts in zip(*(each.partial for each in trials), strict=True)]
            return _agree(sums, unsplit.partial) and all(_agree(each.whole, unsplit.whole) for each in trials)
        except Exception:  # it ran unsplit, so this is the answer: shapes no longer fit
            return False

    def _run(self, plan: SplitPlan, rank: int, ranks: int, sums: list[Tensor] | None) -> Outcome:
        """`sums` stands in for the all-reduces. A column layer passes no gradient back: its own is added up too."""
        parts: list[Tensor] = []

        def all_reduce(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            parts.append(output.detach())
            return output if sums is None else output + (sums[len(parts) - 1] - output.detach())

        model, context = self.model, Context(self.ids, None, self.ids, loss_scale=0.0)
        if not model.has_own_forward:  # which makes a context of its own
            context.tensor_rank, context.tensor_ranks = rank, ranks
        styles = {name: style_of(name, plan) for name, _ in model.named_parameters()}
        # A table holds its outputs along its second axis, where a row layer has its inputs.
        tables = {f"{name}.weight": "row" for name in plan if plan[name] == "column" and _is_table(model, name)}
        cuts = styles | tables
        weights = {name: _widened(each) if self.in_float64 else each for name, each in model.named_parameters()}
        shards = {name: _shard_of(each, cuts[name], rank, ranks) for name, each in weights.items()}
        with ExitStack() as hooks, torch.enable_grad():
            for name, style in plan.items():
                if style == "column":
                    hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(_detached))
                elif style == "row":
                    hooks.enter_context(model.get_submodule(name).register_forward_hook(all_reduce))
            hooks.enter_context(torch.nn.utils.stateless._reparametrize_module(model, shards, tie_weights=True))
            with without_chance(), carried_into_blocks(model) as carried:
                outputs = [model.features(self.ids, context), *(values for _, values in context.reported)]
            generator = torch.Generator().manual_seed(0)
            weighted = [each * torch.randn(each.shape, generator=generator).to(each.device) for each in outputs]
            with without_chance():  # since a block may compute itself again
                torch.stack([each.sum() for each in weighted]).sum().backward()
        gradients: dict[str | None, list[Any]] = defaultdict(list)
        for name, weight in shards.items():
            gradients[styles[name]] += [] if weight.grad is None else [weight.grad]
        carried = [each.float() for each in carried if self.carries_whole]
        return Outcome([*outputs, *carried, *gradients[None]], parts + gradients["heads"])


def _is_table(model: nn.Module, path: str) -> bool:
    return isinstance(model.get_submodule(path), nn.Embedding)


def _detached(layer: nn.Module, inputs: tuple) -> tuple:
    return (inputs[0].detach(),)


def _widened(weight: Tensor) -> Tensor:
    """By its storage, since a large model's matrices are overlapping views that must not be written out."""
    stored = weight.detach().as_strided([weight.untyped_storage().nbytes() // weight.element_size()], [1], 0)
    wide = stored.double() if weight.is_floating_point() else stored
    return wide.as_strided(weight.shape, weight.stride(), weight.storage_offset())


def _shard_of(whole: Tensor, style: str | None, rank: int, ranks: int) -> Tensor:
    if style == "column":
        return whole.detach().chunk(ranks)[rank]
    if style == "row":
        return whole.detach().chunk(ranks, dim=1)[rank] if whole.ndim > 1 else whole.detach() / ranks
    return whole.detach().requires_grad_(whole.is_floating_point())


def _agree(ours: list[Tensor], theirs: list[Tensor]) -> bool:
    pairs = list(zip(ours, theirs, strict=True))
    return all(a.shape == b.shape and a.dist(b) <= TOLERANCE * (b.norm() + TOLERANCE**0.5) for a, b in pairs)
