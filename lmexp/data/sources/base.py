"""What the sources that read files share: which data trains, and which validates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from lmexp.contracts import Dataset, Offers
from lmexp.data.cache import digest
from lmexp.data.io.files import size_of
from lmexp.data.io.finding import Found, Paths, find_files
from lmexp.data.io.reading import Reading
from lmexp.data.io.transform import Transform
from lmexp.errors import UserError

SIDE_FILE_BYTES = 2**20  # a folder may hold this much beside its data, however little that is
Component = Annotated[Callable[..., Any] | None, Offers(("rng",), positional=1)]


class Splits(NamedTuple):
    train: list[str]
    validation: list[str]  # empty where the end of `train` validates
    warnings: list[str]
    refusals: list[str]

    @property
    def parts(self) -> list[list[str]]:
        """The files that train, then those that validate if there are any."""
        return [files for files in (self.train, self.validation) if files]

    def noted_in(self, dataset: Dataset) -> Dataset:
        return replace(
            dataset,
            warnings=(*self.warnings, *dataset.warnings),
            refusals=tuple(self.refusals),
            validates_apart=bool(self.validation),
        )


@dataclass(kw_only=True)
class Transformed:
    """Validation has a transform of its own, so that by default a variant is scored on the baseline's text."""

    transform: Component = None
    val_transform: Component = None

    def readings(self, train: list[str], validation: list[str], val_fraction: float) -> list[Reading]:
        """What trains, then what validates. Without files of its own, that is the end of the last of these."""
        first, last = (
            Reading(files, Transform(component, f"data.{key}") if (component := getattr(self, key)) else None)
            for key, files in (("transform", train), ("val_transform", validation or train))
        )
        return [first, last] if validation or (val_fraction and first.checksum != last.checksum) else [first]


def with_code(dataset: Dataset, train: Reading) -> Dataset:
    """Validation's fingerprint stays that of its contents, by which runs are comparable."""
    if not train.transform:
        return dataset
    fingerprint = digest([dataset.fingerprints["train"], train.checksum])
    return replace(dataset, fingerprints=dataset.fingerprints | {"train": fingerprint})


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

        warnings, refusals = [], []
        for key, (files, skipped, _) in {"data.path": train, "data.val_path": validation}.items():
            if not skipped:
                continue
            text = f"Files of unknown type left out: {len(skipped):,}, such as {max(skipped, key=size_of)}."
            warnings.append(text)
            if sum(map(size_of, skipped)) > max(sum(map(size_of, files)), SIDE_FILE_BYTES):
                refusals.append(f"{text} They are most of {key}: name the files to read by a glob, such as 'DIR/*.md'.")
        held = {Path(file).resolve() for file in validation.files}
        unseen = [file for file in train.files if not held or Path(file).resolve() not in held]
        if not unseen:
            refusals.append(
                "The validation files are the training files, so val/loss would be a training loss. Give data.val_path "
                "other data, or hold out the end of data.path with data.val_path=null data.val_split=null."
            )
        elif count := len(train.files) - len(unseen):
            warnings.append(f"Files of data.path left out of training because they validate: {count:,}.")
        return Splits(unseen or train.files, validation.files, warnings, refusals)


def no_data(files: Sequence[str]) -> UserError:
    others = f", as are the {len(files) - 1} files after it" if len(files) > 1 else ""
    return UserError(f"{files[0]} is empty{others}. Point data.path and data.val_path at files with data.")


def held_out(count: int, val_fraction: float, least: int) -> int:
    """How many of `count` items validate, where `least` of them make a row."""
    held = max(count - int(count * (1 - val_fraction)), least) if val_fraction else 0
    if count - held < least:
        raise UserError("The data is too small to train on. Add more, or set data.val_fraction=0.")
    return held


def share(count: int, total: int) -> str:
    percent = 100 * count / total
    return f"{count:,} of {total:,} ({percent:.{2 if percent < 99 else 4}g}%)"
