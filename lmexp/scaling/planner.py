"""What a ladder's runs cost, in FLOPs or in minutes on the hardware at hand, and which plan a budget buys."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lmexp.run.resolving import MOST_PASSES
from lmexp.scaling.plan import TIMING_ROUNDS, Budget, Plan, Price, Size, Stage
from lmexp.scaling.variant import STRETCHES, Variant

SIZES = 3  # unless the user says
# With fewer tokens a parameter, a smaller model would have been cheaper. With many more, a larger one would.
LEAST_TOKENS_PER_PARAMETER, MOST_TOKENS_PER_PARAMETER = 6, 24
GROWTH = 0.75  # beyond what was timed, a token's time is taken to grow as this power of its FLOPs


@dataclass
class Planner:
    budget: Budget
    seeds: list[int]
    most_sizes: int | None
    variants: list[Variant]  # the baseline first

    def __post_init__(self) -> None:
        self.baseline = self.variants[0]
        self.least_tokens = max(each.least_tokens for each in self.variants)  # for a run to have enough steps
        self.most_tokens = MOST_PASSES * (self.baseline.run.dataset.tokens_per_epoch or math.inf)
        self.prices = self.in_minutes if self.budget.unit == "minutes" else self.in_flops

    def choose(self, narrowest: Iterable[Size]) -> Plan:
        """The largest models that the budget trains long enough; or else fewer sizes; or else one, trained briefly."""
        narrowest = list(narrowest)
        for count, first in itertools.product(range(self.most_sizes or SIZES, 0, -1), narrowest):
            if self._affords(self.least(first, count)):
                while self._affords(self.least(first.larger, count)):
                    first = first.larger
                return self._longest(self.least(first, count))
        plan = self.least(narrowest[-1], 1)
        brief = self._longest(plan, least=0)
        if brief.tokens[0] >= 0.99 * min(self.least_tokens, self.most_tokens):
            return brief
        return self._longest(replace(plan, stages=plan.stages[:1]), least=0)

    def least(self, first: Size, count: int) -> Plan:
        first = self._suitable(first)
        tokens = max(LEAST_TOKENS_PER_PARAMETER * self.baseline.model(first).active_parameters, self.least_tokens)
        plan = Plan(self.budget, [first], [tokens], [], self.seeds, self.most_sizes)
        plan.stages = [Stage(0, seeds) for seeds in plan.looks]
        while len(plan.sizes) < count:
            plan = self.with_larger_size(plan)
        return plan

    def with_larger_size(self, plan: Plan) -> Plan:
        size, model = self._suitable(plan.sizes[-1].larger), self.baseline.model
        tokens = plan.tokens[-1] * model(size).active_parameters / model(plan.sizes[-1]).active_parameters
        stages = [*plan.stages, Stage(len(plan.sizes), plan.looks[0])]
        return replace(plan, sizes=[*plan.sizes, size], tokens=[*plan.tokens, tokens], stages=stages)

    def extensions(self, plan: Plan, is_clear: bool) -> list[Plan]:
        """The ways to spend what is left, the best first: on seeds until the answer is clear, and then on size."""
        larger = self.with_larger_size(plan)
        fits = len(plan.sizes) < (plan.most_sizes or math.inf) and self.has_data_for(larger)
        seeds = [] if is_clear else plan.with_more_seeds()
        return [larger] * fits + seeds if len(plan.sizes) == 1 else seeds + [larger] * fits

    def for_a_second_size(self, plan: Plan, narrowest: Size) -> str:
        """What the command needs, with some to spare for rates that take more tries than planned."""
        afresh, added = self.least(narrowest, 2), self.with_larger_size(plan)
        if not self.has_data_for(afresh):
            return "more data and a new run.dir"
        can_add = self.has_data_for(added)
        budget = replace(self.budget, amount=1.15 * max(afresh.cost(self.prices), can_add * added.cost(self.prices)))
        return str(budget) + " --sizes 2" * (plan.most_sizes == 1) + " and a new run.dir" * (not can_add)

    def has_data_for(self, plan: Plan) -> bool:
        return plan.tokens[-1] <= self.most_tokens

    def in_flops(self, size: Size, tokens: float) -> list[Price]:
        return self._prices(tokens, [(0, each.model(size).flops_per_token) for each in self.variants])

    def in_minutes(self, size: Size, tokens: float) -> list[Price]:
        return self._prices(tokens, [self._minutes(each, size) for each in self.variants])

    def _minutes(self, variant: Variant, size: Size) -> Sequence[float]:
        """Of a run's overhead, and of a token, going by the few sizes that have been timed."""
        known = variant if variant.timed else self.baseline
        timed = sorted((known.model(each).flops_per_token, *seconds) for each, seconds in known.timed.items())
        (flops, overhead, per_token), wanted = np.log(timed).T, np.log(variant.model(size).flops_per_token)
        beyond = GROWTH * max(wanted - flops[-1], 0)
        return list(np.exp([np.interp(wanted, flops, overhead), np.interp(wanted, flops, per_token) + beyond]) / 60)

    def _prices(self, tokens: float, rates: list[Sequence[float]]) -> list[Price]:
        """The baseline is timed beside each of the others."""
        baseline, *others = (_price(each, tokens, *rate) for each, rate in zip(self.variants, rates, strict=True))
        return [baseline._replace(timing=baseline.timing * max(len(others), 1)), *others]

    def _suitable(self, size: Size) -> Size:
        """The first from this one on that every variant takes. If none is near, this one, which will be refused."""
        near = (size, size.larger, size.larger.larger, size.larger.larger.larger)
        return next((each for each in near if all(variant.takes(each) for variant in self.variants)), size)

    def _affords(self, plan: Plan) -> bool:
        return self.has_data_for(plan) and plan.cost(self.prices) <= self.budget.amount

    def _longest(self, plan: Plan, least: float = 1) -> Plan:
        """With as many times its tokens as the budget and the data afford."""
        low, high = least, MOST_TOKENS_PER_PARAMETER / LEAST_TOKENS_PER_PARAMETER
        for _ in range(30):
            middle = (low + high) / 2
            low, high = (middle, high) if self._affords(_scaled(plan, middle)) else (low, middle)
        return _scaled(plan, low)


def _scaled(plan: Plan, factor: float) -> Plan:
    return replace(plan, tokens=[factor * each for each in plan.tokens])


def _price(variant: Variant, tokens: float, per_run: float, per_token: float) -> Price:
    lengths, per_step = variant.lengths(tokens), per_token * variant.tokens_per_step
    run = per_run + per_step * lengths[-1].steps
    all_lengths = sum(per_run + per_step * (each.steps - each.forks_at) for each in lengths)
    return Price(run, all_lengths - run, TIMING_ROUNDS * (per_run + per_step * STRETCHES * variant.stretch(tokens)))
