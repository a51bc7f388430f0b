"""What the sources that read files share: which data trains, and which validates."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from lmexp.data.io.finding import Found, Paths, find_files
from lmexp.errors import UserError


class Splits(NamedTuple):
    train: list[str]
    validation: list[str]  # empty where the end of `train` validates
    warnings: list[str]


@dataclass(kw_only=True)
class FileSource:
    path: Paths
    val_path: Paths | None = None
    val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.05
    subset: str | None = None
    revision: str | None = None
    split: str = "train"
    val_split: str | None = None

    def find_splits(self, download: bool = True) -> Splits:
        def find(path: Paths, key: str, split: str) -> Found:
            return find_files(path, key, split=split, subset=self.subset, revision=self.revision, download=download)

        train, validation = find(self.path, "data.path", self.split), Found([], [])
        if self.val_path is not None:
            validation = find(self.val_path, "data.val_path", self.val_split or "validation")
        elif self.val_split and train.has_splits:
            validation = find(self.path, "data.path", self.val_split)

        warnings = []
        if skipped := train.skipped + validation.skipped:
            warnings.append(f"Files of unknown type left out: {len(skipped):,}, such as {skipped[0]}.")
        held = {Path(file).resolve() for file in validation.files}
        unseen = [file for file in train.files if not held or Path(file).resolve() not in held]
        if not unseen:
            warnings.append("data.val_path holds the training data, so the validation loss is a training loss.")
        elif count := len(train.files) - len(unseen):
            warnings.append(f"Files of data.path left out of training because they validate: {count:,}.")
        return Splits(unseen or train.files, validation.files, warnings)


def no_data(files: Sequence[str]) -> UserError:
    others = f", as are the {len(files) - 1} files after it" if len(files) > 1 else ""
    return UserError(f"{files[0]} is empty{others}. Point data.path and data.val_path at files with data.")


def held_out(count: int, val_fraction: float, least: int) -> int:
    """How many of `count` items validate, where `least` of them make a row."""
    held = max(count - int(count * (1 - val_fraction)), least) if val_fraction else 0
    if count - held < least:
        raise UserError("The data is too small to train on. Add more, or set data.val_fraction=0.")
    return held
