"""What a ladder trains: for each variant a search for its rate, and then a grid of sizes and lengths."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from lmexp.config.components import accepts
from lmexp.config.keys import flatten, key_of
from lmexp.errors import UserError
from lmexp.run import Run
from lmexp.run.inputs import meta_model
from lmexp.scaling.sizes import Size, choose_sizes

LENGTHS = (1 / 8, 1 / 4, 1 / 2, 1)  # shares of the longest
TUNING_LENGTH = 2  # an index into them
TUNING_RUNS = 5  # that the cost allows for
NOISE_SEEDS = 3  # at the smallest size, to learn how much a seed matters
LEAST_STEPS = 4
RATE_KEYS = ("optimizer.lr", "optimizer.adamw.lr")
CHOSEN_KEYS = ("train.steps", "train.tokens", "train.epochs", "train.stop_at", "init_from", "fork_from")


def merged(*lists: Sequence[str]) -> list[str]:
    """Overrides, of which a later one replaces an earlier one of its key."""
    return list({key_of(each): each for overrides in lists for each in overrides}.values())


class Length(NamedTuple):
    steps: int
    forks_at: int  # the last step that it shares with the length before; 0 for none


@dataclass
class Variant:
    name: str
    overrides: list[str]
    run: Run  # as the user wrote it

    def __post_init__(self) -> None:
        config = self.run.config
        if chosen := [each for each in self.overrides if key_of(each) in CHOSEN_KEYS]:
            raise UserError(f"A ladder trains new models, for as long as --budget allows: leave out {chosen[0]}.")
        if config["init_from"] or not (accepts(config["model"], "base_width") and config["model"].get("width")):
            raise UserError("A ladder trains the built-in decoder from scratch: choose a preset, such as model=tiny.")
        if "loss" not in config["eval"] or not len(self.run.dataset.validation):
            raise UserError("A ladder compares by val/loss: keep eval=loss, and give the data a validation split.")
        if not config["optimizer"].get("lr"):
            raise UserError("A ladder tunes optimizer.lr: give it a value above 0 to start from.")

    def rates(self, doublings: int) -> dict[str, float]:
        """Muon's two move together."""
        flat = flatten(self.run.config)
        return {key: flat[key] * 2.0**doublings for key in RATE_KEYS if key in flat}

    def lengths(self, tokens: float) -> list[Length]:
        """Under WSD, a run is the same as any longer one until its decay begins."""
        steps, schedule = self._steps(tokens), self.run.config["schedule"]
        if not self._is_wsd:
            return [Length(each, 0) for each in steps]
        stable = [each - round(schedule["decay_fraction"] * each) for each in steps[:-1]]
        return [Length(each, end * (end >= self.warmup(tokens))) for each, end in zip(steps, [0, *stable], strict=True)]

    def warmup(self, tokens: float) -> int:
        """In steps, so that all lengths have the same. A share of the run is taken of the longest."""
        from lmexp.optim import Constant

        given = (self.run.config["schedule"].get(key) for key in ("warmup_steps", "warmup_fraction"))
        return Constant(self._steps(tokens)[-1], *given).warmup

    def tokens_trained(self, lengths: Sequence[Length]) -> int:
        return sum(each.steps - each.forks_at for each in lengths) * self._tokens_per_step

    def job(self, size: Size, base: Size, tokens: float, length: int, doublings: int, seed: int) -> list[str]:
        model, lengths = self.run.config["model"], self.lengths(tokens)
        keys: dict[str, Any] = {f"model.{key}": value for key, value in size.of(model).items()}
        if not model.get("base_width") and "model.base_width" not in map(key_of, self.overrides):
            keys["model.base_width"] = base.of(model)["width"]
        keys |= {"train.steps": lengths[length].steps, "seed": seed, **self.rates(doublings)}
        if self._is_wsd:
            keys |= {"schedule.warmup_steps": self.warmup(tokens), "schedule.warmup_fraction": "null"}
        return merged(self.overrides, [f"{key}={value}" for key, value in keys.items()])

    @property
    def _is_wsd(self) -> bool:
        return self.run.config["schedule"]["_target_"] == "lmexp.optim.WarmupStableDecay"

    @property
    def _tokens_per_step(self) -> int:
        return self.run.global_batch_size * self.run.seq_len

    def _steps(self, tokens: float) -> list[int]:
        """Multiples of the shortest, rounded down so that the budget holds."""
        shortest = int(tokens * LENGTHS[0] / self._tokens_per_step)
        return [round(shortest * share / LENGTHS[0]) for share in LENGTHS]


class Plan:
    """`run_of` builds a job's run, and refuses one that cannot be."""

    def __init__(
        self, variants: list[Variant], seeds: list[int], budget: float, count: int, run_of: Callable[[list[str]], Run]
    ) -> None:
        self.variants, self.seeds, self.run_of = variants, seeds, run_of
        baseline = variants[0].run
        self.tokens = 2.0**40  # for a start, so many that rounding to steps changes no share
        self.sizes = choose_sizes(
            [each.run.config["model"] for each in variants],
            max(each.run.dims.tp * each.run.dims.cp for each in variants),
            count,
            lambda size: meta_model(
                baseline.config | {"model": baseline.config["model"] | size.of(baseline.config["model"])},
                baseline.seq_len,
            ).flops_per_token(baseline.seq_len),
            lambda costs: self.tokens * budget / sum(self._flops_of(each, costs) for each in variants),
        )
        self.tokens *= budget / self.flops
        for variant in variants:
            shortest = variant.lengths(self.tokens)[0].steps
            if shortest < max(LEAST_STEPS, variant.warmup(self.tokens) + 1):
                raise UserError(
                    f"With --budget {budget:.3g} the shortest run of {variant.name} would have {shortest} steps, too "
                    "few to warm up and decay. Raise the budget, or lower train.batch_size or schedule.warmup_steps."
                )

    def job(self, variant: Variant, size: Size, length: int, doublings: int, seed: int) -> list[str]:
        return variant.job(size, self.sizes[0], self.tokens, length, doublings, seed)

    def seeds_at(self, index: int) -> list[int]:
        extra = range(1, NOISE_SEEDS - len(self.seeds) + 1) if index == 0 else ()
        return [*self.seeds, *(max(self.seeds) + each for each in extra)]

    @cached_property
    def models(self) -> dict[str, list[dict[str, Any]]]:
        """Each variant's, by size."""

        def describe(variant: Variant, size: Size) -> dict[str, Any]:
            run = self.run_of(self.job(variant, size, 0, 0, self.seeds[0]))
            shape = {key: run.config["model"][key] for key in ("width", "layers", "heads")}
            return shape | {"parameters": run.parameter_count, "flops_per_token": run.flops_per_token}

        return {each.name: [describe(each, size) for size in self.sizes] for each in self.variants}

    @property
    def flops(self) -> float:
        costs = {name: [model["flops_per_token"] for model in models] for name, models in self.models.items()}
        return sum(self._flops_of(variant, costs[variant.name]) for variant in self.variants)

    def _flops_of(self, variant: Variant, costs: list[float]) -> float:
        lengths = variant.lengths(self.tokens)
        grid = variant.tokens_trained(lengths) * sum(
            len(self.seeds_at(index)) * cost for index, cost in enumerate(costs)
        )
        return grid + TUNING_RUNS * costs[0] * variant.tokens_trained([Length(lengths[TUNING_LENGTH].steps, 0)])

    def as_json(self) -> dict[str, Any]:
        def describe(variant: Variant) -> dict[str, Any]:
            lengths = variant.lengths(self.tokens)
            models = [each | {"seeds": self.seeds_at(index)} for index, each in enumerate(self.models[variant.name])]
            return {
                "name": variant.name,
                "models": models,
                "steps": [each.steps for each in lengths],
                "tokens": [variant.tokens_trained([Length(each.steps, 0)]) for each in lengths],
                "forks_at": [each.forks_at for each in lengths],
            }

        grid = len(LENGTHS) * sum(len(self.seeds_at(index)) for index in range(len(self.sizes)))
        runs = len(self.variants) * (TUNING_RUNS + grid)
        return {"flops": self.flops, "runs": runs, "variants": [describe(each) for each in self.variants]}
