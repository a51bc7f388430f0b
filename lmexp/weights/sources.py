"""Open stored weights for a model: a run's, a Hugging Face model's, or either with an adapter."""

import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import xxhash
from torch import Tensor, nn

from lmexp.adapters.peft_format import MERGE, peft_config, read_peft, trained_vocabulary, training_facts
from lmexp.adapters.stored import MergedWeights, StoredAdapter
from lmexp.config import Config, build
from lmexp.config.keys import changed_values, differences, flatten
from lmexp.config.schedules import as_trained
from lmexp.config.stored import checked_config, with_gained_arguments
from lmexp.contracts import Tokenizer, Weights
from lmexp.data import load_tokenizer
from lmexp.errors import UserError
from lmexp.models import LanguageModel, open_weights, starting_weights
from lmexp.models.base import OBJECTIVE
from lmexp.models.weights import MOST_ADDED_TOKENS
from lmexp.store import Checkpoint, RunFolder, find_checkpoint
from lmexp.store.checkpoint import compares_checksums
from lmexp.store.kept import original_of
from lmexp.store.secrets import is_hidden

# Model options that leave a weight's meaning alone.
HARMLESS = (
    *("base_width", "base_layers", "base_final_gain"),
    *("dropout", "vocab_size", "default_tokenizer", "freeze_embeddings", "name", "pretrained", "init"),
    *("balance", "mlp.balance"),
)
IF_CHANGED = {"base": "name their place as adapter.base_path", "teacher": "fork the run with another objective.teacher"}

Weight = Callable[[str], Tensor]


class Source(NamedTuple):
    base: Weights | None  # None is drawn from the seed
    adapter: StoredAdapter | None = None


class Drawn(NamedTuple):
    shapes: dict[str, tuple[int, ...]]
    read: Weight


@dataclass
class Opener:
    """It refuses weights that were made for another model or tokenizer."""

    config: Config
    tokenizer: Tokenizer
    model: LanguageModel  # without an adapter
    build_model: Callable[[], nn.Module]

    def open(self, name: str | None, version: str = "model") -> Source:
        """`name` is as `init_from`. Without one, the source is the model's pretrained weights, if it has any."""
        if not name:
            return Source(self.model.open_pretrained(self.model) if self.model.open_pretrained else None)
        if checkpoint := find_checkpoint(name):
            return self.checkpoint(checkpoint, version)
        if version != "model":
            raise UserError(f"init_weights={version} needs a run as init_from, and {name} is not one.")
        if peft := peft_config(name):
            return self._peft(name, peft)
        meant = [key.partition(".")[0] for key in self.config["run"]["model_overrides"]]
        return Source(open_weights(name, self.model, meant=meant))

    def checkpoint(self, checkpoint: Checkpoint, version: str = "model") -> Source:
        folder = RunFolder(checkpoint.run_path)
        theirs, weights = as_trained(checked_config(folder), folder, checkpoint.step), checkpoint.weights(version)
        weights = weights.where(lambda name: not name.startswith(OBJECTIVE))
        if not theirs["adapter"]:
            self._check_same_model(folder, theirs, weights.shapes)
            return Source(weights)
        self._check_same_model(folder, theirs, self.model.parameter_shapes())
        base = self.base(theirs, base_path_of(self.config) or base_path_of(theirs))
        check_unchanged(checkpoint, lambda: {"base": fingerprint(base)})
        return Source(base, StoredAdapter(build(theirs["adapter"], "adapter"), weights, str(checkpoint.run_path)))

    def base(self, config: Config, path: str | None) -> Weights:
        """The frozen weights of the run that has `config`."""
        if (path or config["model"].get("pretrained", True)) and (base := self._plain(path)):
            return base
        drawn = starting_weights(self.model, config["seed"], None, self.build_model)
        return Drawn(self.model.parameter_shapes(), drawn)

    def merged(self, source: Source) -> Weights | None:
        return MergedWeights(self.model, source.base, source.adapter) if source.base and source.adapter else source.base

    def _peft(self, name: str, peft: Config) -> Source:
        adapter, path = read_peft(name, peft, self.model), base_path_of(self.config) or base_of_peft(self.config, peft)
        resized = f"{name} has cut its base's vocabulary, or added more than {MOST_ADDED_TOKENS} tokens to it. {MERGE}"
        try:
            base = self._plain(path)
        except UserError as error:  # whose advice, to take the base's size, would not fit the adapter's embeddings
            if "model.vocab_size=" in str(error) and trained_vocabulary(name) == self.model.vocab_size:
                raise UserError(resized) from None
            raise
        if not base:
            raise UserError(f"{name} does not name its base: choose it with model=hf model.name=...")
        if any(shape < base.shapes.get(key, ()) for key, shape in adapter.weights.shapes.items()):
            raise UserError(resized)
        trained_on = path and find_checkpoint(path) and training_facts(name).get("base_checkpoint")
        if trained_on and compares_checksums() and trained_on != fingerprint(base):
            raise UserError(
                f"{path} has other weights than those that {name} was trained on. Name the place of its base as "
                "base_model_name_or_path in its adapter_config.json."
            )
        return Source(base, adapter)

    def _plain(self, path: str | None) -> Weights | None:
        if path and Path(path).is_absolute() and not Path(path).exists():
            raise UserError(
                f"The adapter's base is gone from {path}. If it has moved, name the place as adapter.base_path."
            )
        checkpoint = find_checkpoint(path) if path else None
        if RunFolder(checkpoint.run_path).config["adapter"] if checkpoint else path and peft_config(path):
            raise UserError(f"{path} is an adapter, and cannot be another's base: name the weights under it.")
        return self.open(path).base

    def _check_same_model(self, folder: RunFolder, theirs: Config, saved: Mapping[str, tuple[int, ...]]) -> None:
        """Shapes do not show a changed head count or a reordered alphabet, so compare the runs too."""
        before, after = (
            {key: value for key, value in flatten(config["model"]).items() if not key.startswith(HARMLESS)}
            for config in (with_gained_arguments(theirs, self.config), self.config)
        )
        unchecked = [key for key in before if is_hidden(key, before[key])]
        shapes, growing = self.model.parameter_shapes(), self.model.vocabulary_names()
        if shapes.keys() == saved.keys() and all(shapes[name] == saved[name] for name in shapes.keys() - growing):
            meant = tuple(f"{each}." for each in self.config["run"]["model_overrides"])
            unchecked += [key for key in before | after if f"{key}.".startswith(meant)]
        after |= {key: before.get(key) for key in unchecked}
        if changes := differences(before, after):
            if "config" in (model := folder.config["model"]) and model.get("name") != self.config["model"].get("name"):
                name = shlex.quote(str(model.get("name")))
                raise UserError(f"{folder.path} holds another model than this run's: add model=hf model.name={name}")
            raise UserError(
                f"{folder.path} holds another model than this run's. Override the model to match, or, where a "
                "change is meant and keeps every shape, give its key as an override. From its value to this "
                "run's:\n" + "\n".join(f"  model.{change}" for change in changes[:10]) + _to_match(before, after)
            )
        old, new = load_tokenizer(str(folder.tokenizer_path)), self.tokenizer
        shared_ids = range(min(old.vocab_size, new.vocab_size))
        if old.fingerprint != new.fingerprint and any(old.decode([i]) != new.decode([i]) for i in shared_ids):
            raise UserError(f"{folder.path} was trained with another tokenizer: leave tokenizer=auto to take it.")


def base_path_of(config: Config) -> str | None:
    return (config["adapter"] or {}).get("base_path")


def base_of_peft(config: Config, peft: Config) -> str | None:
    """None where that is the model's own pretrained weights."""
    named, model = peft.get("base_model_name_or_path"), config["model"]
    if not model.get("pretrained"):
        return named
    # A run that tuned a hub model has that model's name, and other weights.
    checkpoint = find_checkpoint(named) if isinstance(named, str) else None
    is_tuned = checkpoint and RunFolder(checkpoint.run_path).config["model"].get("name") == original_of(model["name"])
    return named if is_tuned else None


def fingerprint(weights: Weights) -> str:
    """Of their values, whatever the files' place, format or dtype."""
    hasher = xxhash.xxh3_128()
    for name in sorted(weights.shapes):
        hasher.update(name.encode())
        hasher.update(weights.read(name).float().contiguous().numpy().data)
    return hasher.hexdigest()


def check_unchanged(checkpoint: Checkpoint, fingerprints: Callable[[], dict[str, str]]) -> None:
    """Of the weights that a checkpoint depends on and does not hold, by their role."""
    stored = checkpoint.manifest.get("frozen_weights", {})
    for role, current in fingerprints().items() if stored and compares_checksums() else ():
        if stored.get(role, current) != current:
            raise UserError(
                f"The {role} has other weights than those that {checkpoint.run_path} was trained with. "
                f"Put them back, or {IF_CHANGED[role]}."
            )


def _to_match(stored: Config, own: Config) -> str:
    """Overrides, if each difference is a plain value. A part or a mapping is not undone key by key."""
    values = {key: value for key, (value, _) in sorted(changed_values(stored, own).items())}
    if any("." in key or key == "_target_" or isinstance(value, list) for key, value in values.items()):
        return ""
    return "\nTo match it, add: " + shlex.join(f"model.{key}={json.dumps(value)}" for key, value in values.items())
