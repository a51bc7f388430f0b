"""A model with an adapter: a frozen base that no checkpoint holds, and a few weights that train beside it."""

from functools import cached_property, partial
from pathlib import Path

from lmexp.adapters.lora import UP, Adapted, default_match, shortest
from lmexp.adapters.peft_format import peft_config, read_peft, training_facts
from lmexp.adapters.stored import MergedWeights
from lmexp.config import Config, build
from lmexp.config.components import build_part, defaults_of
from lmexp.config.keys import ADAPTER_KEYS, AUTO
from lmexp.config.schema import check_group
from lmexp.config.setup import meta_model
from lmexp.config.stored import checked_config
from lmexp.contracts import Weights
from lmexp.errors import UserError
from lmexp.models import LanguageModel, block_linears, starting_weights, weight_uses
from lmexp.models.weights import check_names, check_shapes, some
from lmexp.optim.groups import freeze
from lmexp.parallel.spec import PRECISIONS
from lmexp.store import RunFolder, find_checkpoint
from lmexp.store.checkpoint import compares_checksums, list_checkpoints
from lmexp.weights.blueprint import Blueprint
from lmexp.weights.sources import Drawn, Weight, base_of_peft, base_path_of, check_unchanged, fingerprint


class AdapterBlueprint(Blueprint):
    adapted: Adapted

    def _modify(self, model: LanguageModel) -> None:
        if self.quantize:
            raise UserError("An adapter quantizes its own base: use quantize=none, and adapter.base=int8 or nf4.")
        self.plain = meta_model(self.config, self.seq_len)
        self.adapter = build_part(self.config, "adapter")
        self.adapted = self.adapter.apply(model, *PRECISIONS[self.config["precision"]])
        self.adapted.read_base = lambda name: self.base.read(name).float()

    def fresh_model(self, config: Config | None = None) -> LanguageModel:
        self.adapter.apply(model := meta_model(config or self.config, self.seq_len), *PRECISIONS["fp32"])
        freeze(model, self.config["train"]["freeze"])
        return model

    @cached_property
    def base(self) -> Weights:
        return self.opener.base(self.config, base_path_of(self.config))

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return {"base": fingerprint(self.base)}

    def initial_weights(self, trains_on: str | None = None) -> Weight:
        """An adapter that `init_from` holds goes on training."""
        name = self.config["init_from"]
        given, stored = self.opener.open(name, self.config["init_weights"]) if name else (None, None)
        is_elsewhere = base_path_of(self.config) != name and compares_checksums()
        if given and not stored and is_elsewhere and fingerprint(given) != self.fingerprints["base"]:
            raise UserError("init_from and adapter.base_path hold different weights: set adapter.base_path=null.")
        check_names(self.adapted.base_shapes, self.base.shapes)
        start = MergedWeights(self.plain, self.base, stored) if stored else self.base
        if trains_on and not isinstance(self.base, Drawn):
            self._check_added_tokens_train(start)
        check_shapes(self.adapted.frozen_shapes, self.base, set())
        if stored:
            if checkpoint := find_checkpoint(name):
                check_unchanged(checkpoint, lambda: self.fingerprints)
            stored.check_fits(self.adapter, self.adapted, block_linears(self.plain))
        if trains_on:
            self._check_updates_count(trains_on, is_new=not stored)
        adapted, seed = self.adapted, self.config["seed"]
        whole = starting_weights(self.plain, seed, start)  # with rows for any added tokens
        update = stored.weights.read if stored else partial(adapted.drawn, seed)
        return self.completed(lambda name: whole(name) if name in adapted.base_shapes else update(name))

    def completed(self, saved: Weight) -> Weight:
        base, adapted = self.base, self.adapted
        return lambda name: saved(name) if name in self.saved_shapes else adapted.rounded(name, base.read(name).float())

    def changes_from(self, folder: RunFolder) -> list[str]:
        if base_path_of(folder.config) == base_path_of(self.config):
            return []
        stored = (each.manifest.get("frozen_weights", {}) for each in list_checkpoints(folder.checkpoints_path))
        differs = any(each.get("base") not in (None, self.fingerprints["base"]) for each in stored)
        return ["the adapter's base has other weights"] if differs else []

    def notes_on_start(self) -> list[str]:
        if not isinstance(self.base, Drawn):
            return []
        return ["The adapter's base is random and stays so: start from trained weights, with model=hf or init_from."]

    def notes_on_layout(self, packs_base: bool) -> list[str]:
        if self.adapter.base == "auto" or packs_base:
            return []
        return [
            f"This layout holds the {self.adapter.base} base as floats. The curve is the same, but no memory is saved: "
            "parallel=ddp and pipeline keep it packed, as does fsdp from torch 2.12 on."
        ]

    def _how_to_thaw(self, name: str) -> str:
        if name in self.saved_shapes:
            return super()._how_to_thaw(name)
        names = ",".join(sorted(self.model.vocabulary_names() & self.adapted.base_shapes.keys()))
        return f"Set 'adapter.also_train=[{names}]', train without an adapter"

    def _check_updates_count(self, device_type: str, is_new: bool) -> None:
        """A layer that is called on a CPU may still have its weight handed to an accelerator's kernel."""
        uses = weight_uses(self.plain)
        skipped = uses.never_called if is_new else set()  # there, an earlier run's update is zero and stays so
        skipped = skipped | (uses.read - uses.never_called if device_type != "cpu" else set())
        layers = [name.removesuffix(UP) for name in self.saved_shapes if name.endswith(UP)]
        if lost := [name for name in layers if name in skipped]:
            fix = (
                "Leave that out of adapter.match" if is_new else "Merge this adapter first, or train with adapter=none"
            )
            raise UserError(
                f"This model reads the weight of {some(shortest(lost, layers))} directly, so an adapter there would be "
                f"skipped and learn nothing. {fix}."
            )


def resolve_adapter(config: Config, model: LanguageModel) -> Config:
    """The `adapter` node, with the base and the settings of the adapter that it goes on training, if there is one."""
    node = config["adapter"] | _base_keys(config)
    if not (undecided := [key for key in ADAPTER_KEYS if node.get(key) == AUTO]):
        return node
    source, theirs = config["init_from"], None
    if source and (checkpoint := find_checkpoint(source)):
        stored = RunFolder(checkpoint.run_path).config["adapter"]
        theirs = stored and build(stored, "adapter")
    elif source and (peft := peft_config(source)):
        theirs = read_peft(source, peft, model).settings
    values = vars(theirs) if theirs else defaults_of(node) | {"match": default_match(model)}
    return check_group("adapter", node | {key: values[key] for key in undecided})


def _base_keys(config: Config) -> Config:
    """An adapter that goes on training keeps its base, and so depends on that alone, and not on the runs before."""
    source, node, rounding = config["init_from"], config["adapter"], "auto"
    if not source or (Path(source).is_absolute() and not Path(source).exists()):
        return {}  # a run with checkpoints of its own does without its source
    if checkpoint := find_checkpoint(source):
        if (theirs := checked_config(RunFolder(checkpoint.run_path)))["adapter"]:
            source, rounding = base_path_of(theirs), theirs["adapter"]["base"]
        elif config["init_weights"] != "model":
            raise UserError("An adapter's base cannot be a run's average: export that with --weights ema first.")
    elif peft := peft_config(source):
        rounding = training_facts(source).get("base", rounding)
        source = base_of_peft(config, peft)
    return {"base": rounding if node["base"] == "auto" else node["base"], "base_path": node["base_path"] or source}
