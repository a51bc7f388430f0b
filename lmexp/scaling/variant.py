"""One side of a comparison, and the overrides of each of its runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lmexp.config.components import accepts
from lmexp.config.keys import flatten, key_of
from lmexp.errors import UserError
from lmexp.run import Run
from lmexp.scaling.plan import LENGTHS, Size
from lmexp.store.outputs import answers_files

RATE_KEYS = ("optimizer.lr", "optimizer.adamw.lr")
CHOSEN_KEYS = ("train.steps", "train.tokens", "train.epochs", "train.stop_at", "init_from", "fork_from")
LEAST_STEPS, ENOUGH_STEPS = 4, 16  # of the shortest run: to train at all, and to be worth judging
STRETCH, STRETCHES = 10, 3  # steps that are timed together, so that work which is done every tenth step counts
WORTH_COMPILING = 1e15  # FLOPs of a run


def merged(*lists: Sequence[str]) -> list[str]:
    """Overrides, of which a later one replaces an earlier one of its key."""
    return list({key_of(each): each for overrides in lists for each in overrides}.values())


class Length(NamedTuple):
    steps: int
    forks_at: int  # the last step that it shares with the length before; 0 for none


class Model(NamedTuple):
    width: int
    parameters: int
    flops_per_token: float

    @property
    def active_parameters(self) -> float:
        """Those that a token computes with, as far as its FLOPs tell. A table's other rows ask for no longer run."""
        return min(self.parameters, self.flops_per_token / 6)


@dataclass
class Variant:
    name: str
    overrides: list[str]
    run: Run  # as the user wrote it
    formulas: Sequence[str] = ()  # keys that follow from others, and keep the values of that run
    timed: dict[Size, tuple[float, float]] = field(default_factory=dict)  # seconds: of a run's overhead, of a token
    _models: dict[Size, Model] = field(default_factory=dict)
    _refused: set[Size] = field(default_factory=set)

    def __post_init__(self) -> None:
        config, model, metric = self.run.config, self.run.config["model"], self.run.config["run"]["metric"]
        chosen = [each for each in self.overrides if key_of(each) in CHOSEN_KEYS]
        if chosen := chosen + ["train.patience"] * bool(config["train"]["patience"]):
            raise UserError(f"A ladder trains new models, for as long as its budget allows: leave out {chosen[0]}.")
        if config["init_from"] or model.get("pretrained") or not isinstance(model.get("width"), int):
            raise UserError("A ladder trains from scratch, and needs a model with a model.width, such as model=tiny.")
        if "val/" in metric and ("loss" not in config["eval"] or not len(self.run.dataset.validation)):
            raise UserError(f"A ladder compares by {metric}: keep eval=loss, and give the data a validation split.")
        if not config["optimizer"].get("lr"):
            raise UserError("A ladder tunes optimizer.lr: give it a value above 0 to start from.")
        if rates := [each["key"] for each in config["train"]["schedules"] if each["key"] in RATE_KEYS]:
            raise UserError(f"A ladder tunes {rates[0]}: leave it out of train.schedules, and shape it by schedule=...")
        for key in answers_files(config):
            raise UserError(f"Each of a ladder's runs would write {key}: leave it out.")

    def model(self, size: Size) -> Model:
        if size not in self._models:
            run, sizes = self.run, size.of(self.run.config["model"])
            config = run.config | {"model": run.config["model"] | sizes}
            try:
                model, flops = run.blueprint.fresh_model(config), run.flops_of(config)
            except UserError as error:
                keys = " ".join(f"model.{key}={value}" for key, value in sizes.items())
                raise UserError(
                    f"{self.name} fails at the ladder's size {keys}. Make it work at that size. If other sizes suit "
                    f"it, name it in the first command of a new ladder, which then passes over this one.\n{error}"
                ) from error
            self._models[size] = Model(sizes["width"], sum(each.numel() for each in model.parameters()), flops)
        return self._models[size]

    def takes(self, size: Size) -> bool:
        """An idea may need an even number of heads, say."""
        if size not in self._refused:
            try:
                self.model(size)
            except UserError:
                self._refused.add(size)
        return size not in self._refused

    def rates(self, doublings: float) -> dict[str, float]:
        """Muon's two move together."""
        flat = flatten(self.run.config)
        return {key: float(f"{flat[key] * 2**doublings:.4g}") for key in RATE_KEYS if key in flat}

    @property
    def tokens_per_step(self) -> float:
        """Without padding."""
        rows, tokens = self.run.dataset.rows_per_epoch, self.run.dataset.tokens_per_epoch
        per_row = min(tokens / rows, self.run.seq_len) if rows and tokens else self.run.seq_len
        return self.run.global_batch_size * per_row

    @property
    def leaves_base_width(self) -> bool:
        """To the ladder, which makes it the smallest size's."""
        is_unset = self.run.config["model"].get("base_width", True) is None
        return is_unset and "model.base_width" not in map(key_of, self.overrides)

    @property
    def least_tokens(self) -> float:
        warmup = self.run.config["schedule"].get("warmup_steps") or 0
        return max(ENOUGH_STEPS, 2 * warmup) / LENGTHS[0] * self.tokens_per_step

    def lengths(self, tokens: float) -> list[Length]:
        """Under WSD, a run is the same as any longer one until its decay begins."""
        steps, schedule = self._steps(tokens), self.run.config["schedule"]
        moving = self.run.config["train"]["schedules"]  # fractions follow the length, and so do a model's mean FLOPs
        if not self._is_wsd or any("fractions" in each or each["key"].startswith("model.") for each in moving):
            return [Length(each, 0) for each in steps]
        stable = [each - round(schedule["decay_fraction"] * each) for each in steps[:-1]]
        forks = [end if end >= self._warmup(tokens) else 0 for end in stable]
        return list(map(Length, steps, [0, *forks]))

    def is_long_enough(self, tokens: float) -> bool:
        return self._steps(tokens)[0] >= max(LEAST_STEPS, self._warmup(tokens) + 1)

    def stretch(self, tokens: float) -> int:
        return max(1, min(STRETCH, self._steps(tokens)[-1] // 8))

    def job(self, size: Size, base: Size, tokens: float, length: int, doublings: float, seed: int) -> list[str]:
        config, model = self.run.config, self.run.config["model"]
        keys = {key: value for key, value in flatten(config).items() if key in self.formulas and key not in CHOSEN_KEYS}
        keys |= {f"model.{key}": value for key, value in size.of(model).items() if accepts(model, key)}
        if self.leaves_base_width:
            keys["model.base_width"] = base.of(model)["width"]
        keys |= {"train.steps": self._steps(tokens)[length], "seed": seed, **self.rates(doublings)}
        if self._is_wsd:
            keys |= {"schedule.warmup_steps": self._warmup(tokens), "schedule.warmup_fraction": "null"}
        if config["train"]["compile"] is None and self.model(size).flops_per_token * tokens < WORTH_COMPILING:
            keys["train.compile"] = "false"
        return merged(self.overrides, [f"{key}={value}" for key, value in keys.items()])

    @property
    def _is_wsd(self) -> bool:
        return self.run.config["schedule"]["_target_"] == "lmexp.optim.WarmupStableDecay"

    def _warmup(self, tokens: float) -> int:
        """In steps, so that all lengths have the same. A share of the run is taken of the longest."""
        from lmexp.optim import Constant

        given = (self.run.config["schedule"].get(key) for key in ("warmup_steps", "warmup_fraction"))
        return Constant(self._steps(tokens)[-1], *given).warmup

    def _steps(self, tokens: float) -> list[int]:
        """Multiples of the shortest, rounded down so that the budget holds."""
        shortest = int(tokens * LENGTHS[0] / self.tokens_per_step + 1e-9)
        return [round(shortest * share / LENGTHS[0]) for share in LENGTHS]
