"""Run: a config is resolved, then frozen, and its parts are then built from the frozen value."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmexp.config import Config, build
from lmexp.config.frozen import FrozenConfig
from lmexp.config.schema import make_importable
from lmexp.contracts import Dataset, Eval, Logger, Tokenizer
from lmexp.data.io.listings import Listings, using_listings
from lmexp.errors import UserError
from lmexp.run.inputs import build_part, meta_model, resolve_data, resolve_model, with_resolved
from lmexp.run.setup import resolve_setup

if TYPE_CHECKING:  # torch must not load before the hardware has set its environment
    import torch

    from lmexp.models import LanguageModel
    from lmexp.parallel.dims import ParallelDims
    from lmexp.parallel.layout import Layout
    from lmexp.parallel.spec import TrainSpec

MOST_TOKENS_PER_STEP = 2**29
ROUNDING = 1e-9  # so that a length of a whole number of steps does not gain one


class Run:
    """Parts are built on first use. The three that resolving had to open are kept, and not opened twice."""

    trains = True

    def __init__(self, config: Config, saved_tokenizer: Path | None = None, processes: int | None = None) -> None:
        self.saved_tokenizer = saved_tokenizer  # of the run's own folder, which outlives the original
        self.listings: Listings = {}
        config, self.hardware, self.layout, self.processes = resolve_setup(config, processes)
        config, self.dataset = self.open_data(config)
        self.config: Config = FrozenConfig(with_resolved(resolve_model(config, self.dataset), parallel=self.layout))

    def __getstate__(self) -> dict[str, Any]:
        """Another process builds its own parts from the config, and from what this one has looked up for all."""
        kept = {name: vars(self)[name] for name in ("config", "saved_tokenizer", "processes", "listings")}
        return kept | {"device_memory_bytes": self.device_memory_bytes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, config=FrozenConfig(state["config"]))
        make_importable(self.config["run"]["import_paths"])
        self.hardware = build_part(self.config, "hw").resolve()

    def open_data(self, config: Config) -> tuple[Config, Dataset]:
        with using_listings(self.listings):
            return resolve_data(config, self.saved_tokenizer)

    def check(self) -> None:
        """Build everything that can be built before launch."""
        import torch

        _ = self.dims, self.schedule, self.sync_methods, self.evals, self.loggers
        try:
            self.optimizer([{"params": [torch.zeros(2, 2, requires_grad=True)]}])
        except ValueError as error:
            raise UserError(f"optimizer: {error}") from None

    @cached_property
    def layout(self) -> Layout:
        return build_part(self.config, "parallel")

    @cached_property
    def dataset(self) -> Dataset:
        return self.open_data(self.config)[1]

    @property
    def tokenizer(self) -> Tokenizer:
        return self.dataset.tokenizer

    @property
    def seq_len(self) -> int:
        return self.dataset.seq_len

    @property
    def global_batch_size(self) -> int:
        return self.config["train"]["batch_size"]

    @property
    def fingerprints(self) -> dict[str, str]:
        return self.dataset.fingerprints | {"tokenizer": self.tokenizer.fingerprint}

    @cached_property
    def model(self) -> LanguageModel:
        """With its parameters on the meta device."""
        from lmexp.models import meta_parameters

        model = meta_model(self.config, self.seq_len)
        if self.quantize:
            with meta_parameters():
                self.quantize.apply(model)
        self._check_data_fits(model)
        return model

    @cached_property
    def parameter_count(self) -> int:
        return sum(weight.numel() for weight in self.model.parameters())

    @cached_property
    def quantize(self) -> Any:
        return self.config["quantize"] and build_part(self.config, "quantize")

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
            total_rows = train["epochs"] * rows
        return math.ceil(total_rows / self.global_batch_size - ROUNDING)

    @cached_property
    def optimizer(self) -> partial[torch.optim.Optimizer]:
        from lmexp.parallel.spec import PRECISIONS

        compute_dtype = PRECISIONS[self.config["precision"]].compute
        node = self.config["optimizer"] | {"_partial_": True}
        return build(node, "optimizer", compute_dtype=compute_dtype, seed=self.config["seed"])

    @cached_property
    def schedule(self) -> Callable[[int], float]:
        return build_part(self.config, "schedule", total_steps=self.steps)

    @cached_property
    def sync_methods(self) -> dict[str, Any]:
        return self._build_each("sync", total_steps=self.steps, seed=self.config["seed"])

    @cached_property
    def evals(self) -> dict[str, Eval]:
        offered = {"tokenizer": self.tokenizer, "context_length": self.model.context_length, "seq_len": self.seq_len}
        with using_listings(self.listings):  # an eval opens its data as it is built
            return self._build_each("eval", dataset=self.dataset, **offered)

    @cached_property
    def loggers(self) -> dict[str, Logger]:
        return self._build_each("logger")

    @cached_property
    def spec(self) -> TrainSpec:
        """Its initial weights are still the meta ones: the real ones depend on where the run starts from."""
        from lmexp.parallel.spec import PRECISIONS, TrainSpec

        train = self.config["train"]
        if self.global_batch_size * self.seq_len > MOST_TOKENS_PER_STEP:
            raise UserError(
                f"train.batch_size={train['batch_size']} rows of data.seq_len={self.seq_len} tokens are over the limit "
                f"of {MOST_TOKENS_PER_STEP:,} tokens a step. The batch size counts rows, not tokens."
            )
        return TrainSpec(
            model=self.model,
            initial_weight=self.model.get_parameter,
            optimizer=self.optimizer,
            decay_norms_and_biases=train["decay_norms_and_biases"],
            precision=PRECISIONS[self.config["precision"]],
            hardware=self.hardware,
            seed=self.config["seed"],
            replicas=self.config["sync"]["replicas"],
            global_batch_size=self.global_batch_size,
            micro_batch_size=train["micro_batch_size"],
            seq_len=self.seq_len,
            isolated=self.trains and (self.dataset.isolated or self.model.needs_positions),
            clip_norm=train["clip_norm"] or None,
            compile=self.hardware.prefers_compiling() if train["compile"] is None else train["compile"],
            activation_checkpointing=train["activation_checkpointing"],
        )

    @cached_property
    def device_memory_bytes(self) -> float | None:
        return self.hardware.memory_bytes()

    @cached_property
    def dims(self) -> ParallelDims:
        syncs = len(self.config["sync"]) > 1
        if syncs and not self.layout.live_weights:
            raise UserError("DeepSpeed's weights cannot be synchronised: use sync=none, or a native layout.")
        if syncs and self.quantize and not self.quantize.synchronises:
            raise UserError("Replicas cannot average int8 weights: use quantize=int8_mixed, or sync=none.")
        from lmexp.run.memory import arrange_to_fit

        dims = arrange_to_fit(self)
        if self.quantize:
            self.hardware.require_feature("int8")
            self.quantize.check(self.optimizer if self.trains else None, dims)
        return dims

    def _build_each(self, group: str, **offered: Any) -> dict[str, Any]:
        names = [name for name, node in self.config[group].items() if isinstance(node, dict)]
        return {name: build_part(self.config, f"{group}.{name}", **offered) for name in names}

    def _check_data_fits(self, model: LanguageModel) -> None:
        from lmexp.models.decoder.config import check_length

        check_length(model.context_length, self.seq_len)
        if self.dataset.largest_id >= model.vocab_size:
            raise UserError(
                f"The data holds token id {self.dataset.largest_id}, beyond the model's vocabulary of "
                f"{model.vocab_size}: choose the tokenizer that made the data, or set "
                f"model.vocab_size={max(self.dataset.largest_id + 1, self.tokenizer.vocab_size)} or more."
            )
