"""A run that only scores."""

import copy
from collections.abc import Collection, Sequence
from functools import cached_property

from lmexp.config import Config
from lmexp.config.components import locate, takes
from lmexp.config.keys import flatten, key_of
from lmexp.config.overrides import parse
from lmexp.console import warn
from lmexp.contracts import Dataset
from lmexp.errors import UserError
from lmexp.objectives import CrossEntropy, Objective
from lmexp.run.parts import Run
from lmexp.run.resolving import unread_dataset
from lmexp.store import RunFolder, find_checkpoint
from lmexp.store.folder import Step
from lmexp.user_code import targets_in
from lmexp.weights.loading import model_config


class Evaluation(Run):
    """It opens the `data` node only for an eval that asks for it."""

    trains = False
    steps = 1  # the run's own length may be in epochs of data that is not read
    objective = CrossEntropy()  # nothing is minimised, so no teacher is opened and no reply is sampled

    @cached_property
    def validator(self) -> Objective | None:
        """The objective, if it has scores of its own for these rows, as DPO and GRPO do."""
        validate = getattr(locate(self.config["objective"]["_target_"]), "validate", Objective.validate)
        if "loss" not in self.config["eval"] or validate is Objective.validate:
            return None
        objective = self.build_objective()
        if not objective.takes(self.dataset.kind):
            return None
        objective.check(self.dataset)
        return objective

    @property
    def global_batch_size(self) -> int:
        return self.processes * (self.config["train"]["micro_batch_size"] or 1)  # any size that the layout accepts

    def open_data(self, config: Config) -> tuple[Config, Dataset]:
        reads_data = any(takes(node, "dataset") for node in config["eval"].values())
        return super().open_data(config) if reads_data else (config, unread_dataset(config))

    def check_same_data(self) -> None:
        """Where it scores a run on that run's own data."""
        checkpoint = self.config["init_from"] and find_checkpoint(self.config["init_from"])
        if checkpoint and self.dataset.kind:
            folder = RunFolder(checkpoint.run_path)
            changed = folder.provenance["fingerprints"].get("validation") != self.fingerprints.get("validation")
            if changed and folder.config["data"] == self.config["data"]:
                raise UserError(
                    f"The validation data has changed since {folder.path} was trained, so the scores would not "
                    "compare. Put it back or, to score the files as they are now, name them in the command."
                )

    def describe(self) -> str:
        """What a score depends on besides the weights and the text."""
        windows = {
            name: node.get("window") or (name == "loss" and self.seq_len) for name, node in self.config["eval"].items()
        }
        each = {name: name + f" in windows of {window:,} tokens" * bool(window) for name, window in windows.items()}
        if self.dataset.kind == "prompts" and self.validator:
            each["loss"] = "the reward of its replies"
        text = f"Scoring {self.config['init_from'] or self.config['model'].get('name')}: {', '.join(each.values())}."
        share = self.dataset.kind and not self.dataset.validates_apart and self.config["data"].get("val_fraction")
        return text + (
            f" The loss is that of the last {share:.0%} of data.path. To score a whole file, set data.val_path."
            if share
            else ""
        )


def lend(lender: Config, config: Config, group: str) -> None:
    """With the lender's code, since another run may keep another version of the same file."""
    config[group] = copy.deepcopy(lender[group])
    if _has_own_code(config, group):
        own = config["run"]["import_paths"] if _has_own_code(config, "model", "adapter", "quantize") else []
        config["run"]["import_paths"] = [*own, *lender["run"]["import_paths"]]


def _has_own_code(config: Config, *groups: str) -> bool:
    return not all(each.startswith("lmexp.") for group in groups for each in targets_in(config[group]))


def _check_paths_are_scored(model: str, settings: Config, given: Collection[str]) -> None:
    for key in (key for key in given if key.startswith("data.") and key.endswith(".path")):
        val_key = key.removesuffix("path") + "val_path"
        if (files := settings.get(val_key)) and val_key not in given:
            raise UserError(f"{model} validates on {files}, whatever {key} is. To score another file, set {val_key}.")


def evaluation_config(
    model: str, overrides: Sequence[str], step: Step, config_dirs: Sequence[str], data_of: Config | None = None
) -> Config:
    """Unlike training, it runs `loss` beside another eval only if that is named too."""
    if data_of:
        overrides = [each for each in overrides if not key_of(each).startswith("data")]
    config = model_config(model, overrides, step, config_dirs, keeps=["objective"])
    if data_of:
        lend(data_of, config, "data")
    given = {override.key_or_group: override.value() for override in parse(overrides)}
    options = named if isinstance(named := given.get("eval"), list) else [named]
    evals = {name: node for name, node in config["eval"].items() if node}
    if evals.keys() - {"loss"} and "loss" not in options and not any(key.startswith("eval.loss") for key in given):
        evals.pop("loss", None)
    if not evals:
        raise UserError("There is nothing to score: name an eval, such as eval=perplexity.")
    if "loss" in evals:
        _check_paths_are_scored(model, flatten(config), given)
    if "loss" in evals and not ("data" in given or data_of or find_checkpoint(model, step)):
        warn(
            f"{model} is not a run, so val/loss is that of the default data, in rows of "
            f"{config['data']['seq_len']} tokens. Choose your own with data=... and data.seq_len."
        )
    return config | {"eval": evals}
