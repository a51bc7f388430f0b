"""A run that only scores."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lmexp.config import Config
from lmexp.config.components import takes
from lmexp.contracts import Dataset
from lmexp.run.inputs import unread_dataset
from lmexp.run.parts import Run

if TYPE_CHECKING:
    from lmexp.models import LanguageModel


class Evaluation(Run):
    """It opens the `data` node only for an eval that asks for it."""

    trains = False

    @property
    def global_batch_size(self) -> int:
        return self.processes * (self.config["train"]["micro_batch_size"] or 1)  # any size that the layout accepts

    def open_data(self, config: Config) -> tuple[Config, Dataset]:
        return super().open_data(config) if _reads_data(config) else (config, unread_dataset(config))

    def _check_data_fits(self, model: LanguageModel) -> None:
        if _reads_data(self.config):
            super()._check_data_fits(model)


def _reads_data(config: Config) -> bool:
    return any(takes(node, "dataset") for node in config["eval"].values())
