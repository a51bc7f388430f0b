"""Run: a config is resolved, then frozen, and its parts are then built from the frozen value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from lmexp.config import Config, build
from lmexp.config.components import build_part, with_resolved
from lmexp.config.keys import AUTO, FrozenConfig, flatten
from lmexp.config.kinship import VALIDATES_ON
from lmexp.config.schedules import Schedules, by_parameter, values_at, with_largest, with_values
from lmexp.config.setup import resolve_setup
from lmexp.contracts import Cursor, Dataset, Eval, Logger, Tokenizer
from lmexp.data.io.finding import Listings, using_listings
from lmexp.data.order import BatchSizes
from lmexp.data.sources.mix import MixedRows
from lmexp.errors import UserError
from lmexp.imports import texts
from lmexp.objectives import Objective
from lmexp.objectives.base import as_objective
from lmexp.run.monitoring import Monitors
from lmexp.run.resolving import default_length, evals_with_windows, resolve_data, tuning_optimizer, with_room_for_tokens
from lmexp.user_code import use_code
from lmexp.weights.companions import with_stop_tokens
from lmexp.weights.loading import blueprint_of, resolve_model

if TYPE_CHECKING:  # torch must not load before the hardware has set its environment
    from lmexp.models import LanguageModel
    from lmexp.parallel.dims import ParallelDims
    from lmexp.parallel.layout import Layout
    from lmexp.parallel.spec import Findings, TrainSpec
    from lmexp.plan.workload import Workload
    from lmexp.weights.blueprint import Blueprint
    from lmexp.weights.teacher import TeacherOf

STEPS_COUNTED = 16  # for the FLOPs of a model that changes with the step
# What the launcher has resolved or looked up for all ranks.
SHARED = ("config", "saved_tokenizer", "processes", "listings", "frozen_fingerprints", "flops_per_token", "findings")


class Run:
    """Parts are built on first use. The three that resolving had to open are kept, and not opened twice."""

    trains = True

    def __init__(self, config: Config, saved_tokenizer: Path | None = None, processes: int | None = None) -> None:
        self.saved_tokenizer = saved_tokenizer  # of the run's own folder, which outlives the original
        self.listings: Listings = {}
        config, self.hardware, self.layout, self.processes = resolve_setup(config, processes)
        config, self.dataset = self.open_data(with_largest(config))
        config = resolve_model(with_room_for_tokens(config, self.dataset), self.seq_len, self.tokenizer.vocab_size)
        self.config: Config = with_resolved(config, parallel=self.layout)
        if self.dataset.kind or not self.trains:  # a plan that leaves the data unread downloads no tokenizer either
            self.dataset = self._with_stop_tokens(self.dataset)
        self._decide_the_rest()
        self.freeze(self.config)

    def _decide_the_rest(self) -> None:
        """Each choice builds parts, which later ones leave as they are."""
        config = self.config
        if AUTO in flatten(config["optimizer"]).values():
            config["optimizer"] = tuning_optimizer(config, self.model, self.objective)
        if any(node.get("window") == AUTO for node in config["eval"].values()):
            config["eval"] = evals_with_windows(config["eval"], self.model, self.seq_len)
        config["train"] = config["train"] | default_length(
            config, self.dataset, self.batch_sizes, self.objective.updates
        )
        config["run"] = config["run"] | {"metric": config["run"]["metric"] or self.objective.metric}

    def freeze(self, config: Config) -> None:
        """The parts that are built stay, so `config` must be the same experiment."""
        self.config = FrozenConfig(config)
        if "blueprint" in vars(self):
            self.blueprint.config = self.config

    def __getstate__(self) -> dict[str, Any]:
        """Another process builds its own parts from the config."""
        shared = {name: value for name, value in vars(self).items() if name in SHARED}
        return shared | {"device_bytes": self.device_bytes, "code": texts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        texts.update(state.pop("code"))
        vars(self).update(state, config=FrozenConfig(state["config"]))
        use_code(self.config)
        self.hardware = build_part(self.config, "hw").resolve()

    def open_data(self, config: Config) -> tuple[Config, Dataset]:
        with using_listings(self.listings):
            return resolve_data(config, self.saved_tokenizer)

    def check(self) -> None:
        """Build everything that can be built before launch."""
        from lmexp.run.checks import check_optimizer, check_parts, check_patience

        _ = self.dims, self.schedule, self.evals, self.loggers
        check_optimizer(self.config, self.spec, self.dims)
        check_parts(self.blueprint, self.spec, self.dataset)
        check_patience(self.config, self.dataset)
        _ = self.schedules
        self.monitors.rehearse()

    def notes(self) -> list[str]:
        """What is allowed, and may not be what the user meant. Call it while the model is still whole."""
        from lmexp.run.checks import notes_on, notes_on_passes, notes_on_patience

        of_layout = self.blueprint.notes_on_layout(self.dims.packs_base)
        of_patience = notes_on_patience(self.config, self.steps)
        of_length = [*of_patience, *notes_on_passes(self.config["train"]["tokens"], self.passes())]
        return [*self.layout.notes, *notes_on(self.blueprint, self.spec), *of_layout, *of_length]

    def arrange(self, workload: Workload, layout: Layout) -> ParallelDims:
        """Refuses a layout under which some part cannot work."""
        from lmexp.parallel.boundary import boundaries
        from lmexp.run import checks

        checks.check_sync(self.blueprint, layout)
        if self.trains:
            checks.check_trainable(self.blueprint, self.dataset.kind, self.objective)
        checks.check_hidden_targets(self.blueprint, self.objective if self.trains else None, self.teacher)
        for findings in self.findings.values():
            checks.check_no_leaks(findings.leaks, self.config)
        dims = workload.arrange(layout)
        boundaries(self.model, self.findings["model"].carried, dims.stages)
        if self.teacher:
            self.teacher.check(dims, self.hardware, self.findings["teacher"])
        if self.objective.samples:
            checks.check_sampling(self.config["train"], self.objective.updates, dims)
        if self.objective.compares_rows:
            checks.check_whole_steps(self.config, dims)
        if dims.replicas > 1 and self.objective.overrides("steps"):
            checks.check_objective_is_fixed(self.config["train"])
        if quantize := self.blueprint.quantize:
            self.hardware.require_feature(quantize.feature)
            quantize.check(self.spec.optimizer if self.trains else None, dims)
        return dims

    def memory_advice(self) -> str:
        return self.workload.advice(self.dims, estimates=False)

    @cached_property
    def layout(self) -> Layout:
        return build_part(self.config, "parallel")

    @cached_property
    def dataset(self) -> Dataset:
        return self._with_stop_tokens(self.open_data(self.config)[1])

    @property
    def tokenizer(self) -> Tokenizer:
        return self.dataset.tokenizer

    @property
    def seq_len(self) -> int:
        return self.dataset.seq_len

    @property
    def global_batch_size(self) -> int:
        return self.config["train"]["batch_size"] * (self.objective.samples or 1)

    @property
    def batch_sizes(self) -> BatchSizes:
        return BatchSizes.of(self.config["train"])

    @property
    def fingerprints(self) -> dict[str, str]:
        return self.dataset.fingerprints | {"tokenizer": self.tokenizer.fingerprint}

    @property
    def measured(self) -> dict[str, str]:
        """The fingerprints by which its metrics compare with another run's."""
        return self.fingerprints | {VALIDATES_ON: self.dataset.validates_on}

    def passes(self, cursor: Cursor | None = None, step: int = 0) -> dict[str, float]:
        """By the run's end, over each source that has a size. A fork may have changed the data or the batch size."""
        dataset, cursor, updates = self.dataset, cursor or Cursor(), self.objective.updates
        step += -step % updates  # the rows of an unfinished set of updates have been read
        through, last = self.batch_sizes.rows_through, max(self.steps, step)
        rows, sources = {"the data": cursor.rows + (through(last) - through(step)) // updates}, {"the data": dataset}
        if isinstance(dataset.train, MixedRows):
            rows, sources = dataset.train.rows_by(last, cursor, step, through), dataset.sources
        return {name: rows[name] / each.rows_per_epoch for name, each in sources.items() if each.rows_per_epoch}

    @cached_property
    def blueprint(self) -> Blueprint:
        from lmexp.run.checks import check_data_fits

        blueprint = blueprint_of(self.config, self.seq_len, self.tokenizer)
        if self.dataset.kind or self.trains:
            check_data_fits(self.dataset, blueprint.model)
        return blueprint

    @property
    def model(self) -> LanguageModel:
        """With its parameters on the meta device."""
        return self.blueprint.model

    @cached_property
    def teacher(self) -> TeacherOf | None:
        from lmexp.weights.teacher import teacher_of

        return teacher_of(self.blueprint, self.objective.teacher)

    @cached_property
    def frozen_fingerprints(self) -> dict[str, str]:
        """By their role, of the weights that checkpoints depend on and do not hold."""
        from lmexp.weights.sources import fingerprint

        return self.blueprint.fingerprints | ({"teacher": fingerprint(self.teacher.weights())} if self.teacher else {})

    @cached_property
    def flops_per_token(self) -> float:
        return self.flops_of(self.config)

    def flops_of(self, config: Config) -> float:
        """For each token, with the objective's layers and a teacher's pass. Under a schedule, the run's mean."""
        from lmexp.models.meta import seeded
        from lmexp.verify.losses import flops_of

        length = self.dataset.usual_len or self.seq_len  # one long conversation may have set seq_len
        configs = [config]
        if any(each["key"].startswith("model.") for each in config["train"]["schedules"]):
            rows, count = self.batch_sizes.rows_through(self.steps), min(self.steps, STEPS_COUNTED)
            steps = [self.batch_sizes.steps_for(rows * (index + 0.5) / count) for index in range(count)]
            configs = [with_values(config, values_at(config, step, self.steps)) for step in steps]
        with seeded(0):
            own = fmean((model := self.blueprint.fresh_model(each)).flops_per_token(length) for each in configs)
            own += flops_of(self.objective, partial(self.blueprint.build_objective, model), model, length)
            return own + (self.teacher.flops_per_token(length) if self.teacher else 0)

    @cached_property
    def steps(self) -> int:
        train, rows, tokens = self.config["train"], self.dataset.rows_per_epoch, self.dataset.tokens_per_epoch
        if train["steps"]:
            return train["steps"]
        if train["tokens"]:
            total_rows = train["tokens"] / (tokens / rows if rows and tokens else self.seq_len)
        elif rows is None:
            raise UserError("A stream or a mix has no epochs: give the length as train.steps or train.tokens.")
        else:
            total_rows = train["epochs"] * rows * self.objective.updates
        return self.batch_sizes.steps_for(total_rows)

    @cached_property
    def objective(self) -> Objective:
        from lmexp.models.meta import seeded

        with seeded(0):  # so that its random buffers are the same on every rank, and after a resume
            return as_objective(self.build_objective())

    def build_objective(self) -> Any:
        return self.blueprint.build_objective()

    @cached_property
    def findings(self) -> dict[str, Findings]:
        """What the traced pass sees the model do, and the teacher."""
        from lmexp.verify.losses import with_objective
        from lmexp.verify.splits import Split
        from lmexp.verify.trace import findings_of

        def traced(blueprint: Blueprint, packed: bool, trains: bool) -> Findings:
            split = Split(self.layout.tp, self.layout.pp > 1) if trains or self.layout.tp > 1 else None
            return findings_of(blueprint.config, blueprint.parameter_count, blueprint.seq_len, packed, split)

        of_model = traced(self.blueprint, self.dataset.isolated, self.trains)
        found = {"model": with_objective(of_model, self.objective, self.model)}
        if self.teacher:
            with self.teacher.named():
                found["teacher"] = traced(self.teacher.blueprint, False, False)
        return found

    @cached_property
    def monitors(self) -> Monitors:
        every = {name: node["every"] for name, node in self.config["monitor"].items()}
        return Monitors(self._build_each("monitor", tokenizer=self.tokenizer), every, self.tokenizer)

    @cached_property
    def schedule(self) -> Callable[[int], float]:
        return build_part(self.config, "schedule", total_steps=self.steps)

    @cached_property
    def schedules(self) -> Schedules:
        """Ask for it while the model is whole."""
        from lmexp.models.meta import seeded
        from lmexp.optim.groups import named_groups, optimizer_for

        def build_anew(group: str, config: Config) -> Any:
            with seeded(0):
                if group == "model":
                    return blueprint_of(config, self.seq_len, self.tokenizer).model
                if group == "objective":
                    return build_part(config, "objective", tokenizer=self.tokenizer)
                spec, weights = self.spec, dict(self.spec.model.named_parameters())
                groups = named_groups(spec.model, spec.decay_norms_and_biases, spec.param_groups)
                return by_parameter(optimizer_for(weights, groups, self._optimizer_of(config)), weights)

        return Schedules(self.config, self.steps if self.trains else 0, build_anew)

    def _optimizer_of(self, config: Config) -> Any:
        from lmexp.parallel.spec import PRECISIONS

        offered = {"compute_dtype": PRECISIONS[config["precision"]].compute, "seed": config["seed"]}
        return build(config["optimizer"] | {"_partial_": True}, "optimizer", **offered)

    @cached_property
    def sync_methods(self) -> dict[str, Any]:
        return self._build_each("sync", total_steps=self.steps, seed=self.config["seed"])

    @cached_property
    def evals(self) -> dict[str, Eval]:
        offered = {"tokenizer": self.tokenizer, "context_length": self.model.context_length, "seq_len": self.seq_len}
        offered |= {"trained_length": self.model.trained_length, "causal": self.model.causal}
        with using_listings(self.listings):  # an eval opens its data as it is built
            return self._build_each("eval", dataset=self.dataset, **offered)

    @cached_property
    def loggers(self) -> dict[str, Logger]:
        return self._build_each("logger")

    @cached_property
    def spec(self) -> TrainSpec:
        """Its initial weights are still the meta ones: the real ones depend on where the run starts from."""
        from lmexp.objectives.parameters import lend_parameters
        from lmexp.parallel.spec import PRECISIONS, TrainSpec
        from lmexp.run.checks import check_step_size

        train, seed, precision = self.config["train"], self.config["seed"], PRECISIONS[self.config["precision"]]
        check_step_size(train["batch_size"], self.global_batch_size, self.seq_len)
        findings = self.findings["model"]  # while the objective still has its parameters
        lend_parameters(self.objective, self.model)
        self.model.sampler = (
            self.objective.sample if self.objective.overrides("sample") and not self.model.causal else None
        )
        isolated = self.trains and (self.dataset.isolated or self.model.needs_positions)
        gains_by_compiling = self.hardware.prefers_compiling() and not (isolated and self.model.regroups_documents)
        return TrainSpec(
            model=self.model,
            initial_weight=self.model.get_parameter,
            optimizer=self._optimizer_of(self.config),
            decay_norms_and_biases=train["decay_norms_and_biases"],
            precision=precision,
            hardware=self.hardware,
            seed=seed,
            replicas=self.config["sync"]["replicas"],
            global_batch_size=self.global_batch_size,
            micro_batch_size=train["micro_batch_size"],
            seq_len=self.seq_len,
            isolated=isolated,
            clip_norm=train["clip_norm"] or None,
            compile=gains_by_compiling if train["compile"] is None else train["compile"],
            activation_checkpointing=train["activation_checkpointing"],
            objective=self.objective,
            findings=findings,
            adapted=self.blueprint.adapted,
            param_groups=train["param_groups"],
            ema_decay=train["ema_decay"],
            ramp_batch_sizes=[stage["batch_size"] * (self.objective.samples or 1) for stage in train["batch_ramp"]],
            skip_spikes=train["skip_spikes"],
            skip_steps=frozenset(train["skip_steps"]),
        )

    @cached_property
    def device_bytes(self) -> float | None:
        return self.hardware.memory_bytes()

    @cached_property
    def workload(self) -> Workload:
        from lmexp.plan.workload import Workload

        spec, teacher, syncs = self.spec, self.teacher.model if self.teacher else None, list(self.sync_methods.values())
        return Workload(spec, self.processes, self.device_bytes, self.trains, self.dataset.usual_len, teacher, syncs)

    @cached_property
    def dims(self) -> ParallelDims:
        return self.arrange(self.workload, self.layout)

    def _with_stop_tokens(self, dataset: Dataset) -> Dataset:
        return replace(dataset, tokenizer=with_stop_tokens(dataset.tokenizer, self.config, self.saved_tokenizer))

    def _build_each(self, group: str, **offered: Any) -> dict[str, Any]:
        names = [name for name, node in self.config[group].items() if isinstance(node, dict)]
        return {name: build_part(self.config, f"{group}.{name}", **offered) for name in names}
