"""Whether a run's weights have trained on some validation data, in that run or in one that it started from."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lmexp.config import Config
from lmexp.config.keys import flatten, start_of
from lmexp.config.kinship import forms_of
from lmexp.config.stored import checked_config
from lmexp.data.overlap import REFUSED_SHARE, share_trained_on
from lmexp.errors import UserError
from lmexp.run.parts import Run
from lmexp.run.resolving import resolve_data
from lmexp.store import RunFolder, find_run
from lmexp.store.kept import home_of, original_of
from lmexp.user_code import targets_in


def leak_into(run: Run, folder: RunFolder, runs_its_code: bool) -> str | None:
    """In words, if `folder` or an ancestor trained on `run`'s validation data. Data that is gone is passed over."""
    if not len(run.dataset.validation):
        return None
    for generation, (ancestor, config) in enumerate(_lineage(folder)):
        is_trusted = runs_its_code and not generation
        is_other = ancestor.provenance["fingerprints"].get("validation") != run.fingerprints.get("validation")
        if is_other and (is_trusted or _is_worth_reading(config["data"], run.config)):
            with suppress(UserError):
                config = config if is_trusted else run.config | {"data": config["data"]}
                _, theirs = resolve_data(config, ancestor.tokenizer_path)
                if (share := share_trained_on(run.dataset, theirs)) >= REFUSED_SHARE:
                    name = os.path.relpath(home_of(Path(original_of(str(ancestor.path)))))
                    return f"{name} trained on {share:.0%} of the validation data"
    return None


def _lineage(folder: RunFolder) -> Iterator[tuple[RunFolder, Config]]:
    seen = set()
    with suppress(UserError):
        while folder.path not in seen:
            seen.add(folder.path)
            yield folder, (config := checked_config(folder))
            folder = find_run(start_of(config)) or folder


def _is_worth_reading(data: Config, own: Config) -> bool:
    """Not if that runs new code or opens a stream, or if one side has only running text and the other only examples."""
    theirs = {*targets_in(data)}
    is_known = all(each.startswith("lmexp.") for each in theirs - {*targets_in(own)})
    streams = any(value for key, value in flatten(data).items() if key.endswith("streaming"))
    return is_known and not streams and bool(forms_of(data) & forms_of(own["data"]))
