"""Run: a config turned into objects through `_target_`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmexp.config import Config, build
from lmexp.config.components import accepts, takes
from lmexp.config.schema import INJECTED, RESERVED, check_group, check_plain_keys
from lmexp.contracts import Dataset, Eval, Logger, Tokenizer, resolved_config_of
from lmexp.data import load_tokenizer, tokenizer_node
from lmexp.data.listings import Listings, using_listings
from lmexp.errors import UserError
from lmexp.hardware import Hardware
from lmexp.run.defaults import (
    DEFAULT_STEPS,
    choose_precision,
    choose_tokenizer,
    count_processes,
    count_replicas,
    count_steps,
)
from lmexp.store import RunFolder, is_run

if TYPE_CHECKING:  # torch must not load before the hardware has set its environment
    import torch

    from lmexp.models import LanguageModel
    from lmexp.parallel.dims import ParallelDims
    from lmexp.parallel.layout import Layout
    from lmexp.parallel.spec import TrainSpec

MOST_TOKENS_PER_STEP = 2**29


class Run:
    """Parts are built on first use, and each writes what it settled, such as a default size, into `config`."""

    trains = True

    def __init__(self, config: Config, saved_tokenizer: Path | None = None, processes: int | None = None) -> None:
        self.config = config = check_plain_keys(config)
        self.saved_tokenizer = saved_tokenizer  # of the run's own folder, which outlives the original
        self.given_processes = processes  # by a launcher that started us
        self.listings: Listings = {}
        if config["init_from"] and is_run(config["init_from"]):  # which may train on, so name the checkpoint
            config["init_from"] = str(RunFolder(config["init_from"]).checkpoint().path)
        config["hw"] = check_group("hw", config["hw"])
        self.hardware: Hardware = self._build("hw").resolve()
        if config["tokenizer"] == {"_target_": "auto"}:
            config["tokenizer"] = tokenizer_node(choose_tokenizer(config))
        for group in INJECTED:
            config[group] = check_group(group, config[group])
        config["precision"] = choose_precision(config, self.hardware)
        self.layout: Layout = self._build("parallel")
        self.processes = processes or count_processes(config, self.layout, self.hardware)
        config["sync"]["replicas"] = count_replicas(config, self.layout, self.processes)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process builds its own parts from the config, and from what this one has looked up for all."""
        looked_up = {"listings": self.listings, "device_memory_bytes": self.device_memory_bytes}
        return type(self), (self.config, self.saved_tokenizer, self.given_processes), looked_up

    def check(self) -> None:
        """Build everything that can be built before launch. `config` is then frozen."""
        import torch

        _ = self.dims, self.schedule, self.sync_methods, self.evals, self.loggers
        try:
            self.optimizer([{"params": [torch.zeros(2, 2, requires_grad=True)]}])
        except ValueError as error:
            raise UserError(f"optimizer: {error}") from None

    @cached_property
    def given_tokenizer(self) -> Tokenizer:
        return load_tokenizer(str(self.saved_tokenizer)) if self.saved_tokenizer else self._build("tokenizer")

    @cached_property
    def dataset(self) -> Dataset:
        source = self._build("data")
        with using_listings(self.listings):
            dataset: Dataset = source.load(self.given_tokenizer)
        self._settle("data", source)
        if not self.saved_tokenizer:
            self._settle("tokenizer", dataset.tokenizer)
        return dataset

    @property
    def tokenizer(self) -> Tokenizer:
        return self.dataset.tokenizer

    @property
    def seq_len(self) -> int:
        return self.dataset.seq_len

    @property
    def isolated(self) -> bool:
        return self.dataset.isolated or self.model.needs_positions

    @property
    def vocab_size(self) -> int:
        return self.tokenizer.vocab_size

    @property
    def fingerprints(self) -> dict[str, str]:
        return self.dataset.fingerprints | {"tokenizer": self.tokenizer.fingerprint}

    @cached_property
    def model(self) -> LanguageModel:
        """With its parameters on the meta device."""
        from lmexp.models import meta_parameters

        node = self.config["model"]
        if node.get("vocab_size") is None and takes(node, "vocab_size"):
            node["vocab_size"] = self.vocab_size
        seq_len = self.seq_len
        with meta_parameters():
            model: LanguageModel = self._build("model", seq_len=seq_len)
            if self.quantize:
                self.quantize.apply(model)
        self._check_data_fits(model)
        return model

    @cached_property
    def parameter_count(self) -> int:
        return sum(weight.numel() for weight in self.model.parameters())

    @cached_property
    def quantize(self) -> Any:
        return self.config["quantize"] and self._build("quantize")

    @cached_property
    def steps(self) -> int:
        train = self.config["train"]
        if train["epochs"] or train["tokens"]:
            return count_steps(train, self.dataset)
        train["steps"] = train["steps"] or DEFAULT_STEPS
        return train["steps"]

    @cached_property
    def optimizer(self) -> partial[torch.optim.Optimizer]:
        from lmexp.parallel.spec import PRECISIONS

        compute_dtype = PRECISIONS[self.config["precision"]].compute
        node = self.config["optimizer"] | {"_partial_": True}
        return build(node, "optimizer", compute_dtype=compute_dtype, seed=self.config["seed"])

    @cached_property
    def schedule(self) -> Callable[[int], float]:
        return self._build("schedule", total_steps=self.steps)

    @cached_property
    def sync_methods(self) -> dict[str, Any]:
        offered = {"total_steps": self.steps, "seed": self.config["seed"]}
        return {name: self._build(f"sync.{name}", **offered) for name in self.config["sync"] if name != "replicas"}

    @cached_property
    def evals(self) -> dict[str, Eval]:
        offered = {"tokenizer": self.tokenizer, "context_length": self.model.context_length, "seq_len": self.seq_len}
        return {
            name: self._build(f"eval.{name}", **offered, dataset=self.dataset if takes(node, "dataset") else None)
            for name, node in self.config["eval"].items()
        }

    @cached_property
    def loggers(self) -> dict[str, Logger]:
        return {name: self._build(f"logger.{name}") for name in self.config["logger"]}

    @cached_property
    def spec(self) -> TrainSpec:
        """Its initial weights are still the meta ones: the real ones depend on where the run starts from."""
        from lmexp.parallel.spec import PRECISIONS, TrainSpec

        train = self.config["train"]
        if train["batch_size"] * self.seq_len > MOST_TOKENS_PER_STEP:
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
            global_batch_size=train["batch_size"],
            micro_batch_size=train["micro_batch_size"],
            seq_len=self.seq_len,
            isolated=self.isolated,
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
        self._settle("parallel", self.layout)
        if self.quantize:
            self.hardware.require_feature("int8")
            self.quantize.check(self.optimizer if self.trains else None, dims)
        return dims

    def _build(self, key: str, **offered: Any) -> Any:
        """The component at `key`, such as "data" or "eval.loss"."""
        reserved = RESERVED.get(key.partition(".")[0], ())
        node = {name: value for name, value in self._node(key).items() if name not in reserved}
        with using_listings(self.listings):  # an eval opens its data as it is built
            component = build(copy.deepcopy(node), key, **offered)
        self._settle(key, component)
        return component

    def _node(self, key: str) -> Config:
        group, _, name = key.partition(".")
        return self.config[group][name] if name else self.config[group]

    def _settle(self, key: str, component: Any) -> None:
        """A function or a subclass need not take every key that the class under it settles."""
        node, settled = self._node(key), resolved_config_of(component)
        _merge(node, {name: value for name, value in settled.items() if accepts(node, name)})

    def _check_data_fits(self, model: LanguageModel) -> None:
        from lmexp.models.shape import check_length

        check_length(model.context_length, self.seq_len)
        if self.dataset.largest_id >= model.vocab_size:
            raise UserError(
                f"The data holds token id {self.dataset.largest_id}, beyond the model's vocabulary of "
                f"{model.vocab_size}: choose the tokenizer that made the data, or set "
                f"model.vocab_size={max(self.dataset.largest_id + 1, self.vocab_size)} or more."
            )


def _merge(node: Config, settled: Config) -> None:
    """Key by key, since a part may settle a few keys of a part inside it, as a mix does."""
    for key, value in settled.items():
        if isinstance(value, dict) and isinstance(node.get(key), dict):
            _merge(node[key], value)
        else:
            node[key] = value
