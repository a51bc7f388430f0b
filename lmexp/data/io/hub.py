"""The files of a hub data set. A listing costs dozens of rate-limited calls, so each commit is listed once."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from lmexp.data.cache import cached
from lmexp.data.io.hub_file import HubFile
from lmexp.data.io.hub_retries import Busy, busy_response, patiently
from lmexp.data.io.listings import current_listings
from lmexp.errors import RunError

T = TypeVar("T")


def streamed_splits(name: str, subset: str | None, revision: str | None) -> dict[str, list[str]]:
    """Each split's files, as they lie on the hub."""
    commit, listings = _commit(name, revision), current_listings()
    key = ("hub files", name, subset, commit)
    if commit is None:
        _builder(name, subset, revision)  # which says what is wrong, unless it has a downloaded copy
        raise RunError(f"The hub cannot be reached, so {name} cannot be streamed.")
    if key not in listings:
        listings[key] = cached(key, lambda _: _sizes(name, _builder_at(name, subset, commit))).summary
    return {split: [HubFile(*file) for file in files] for split, files in listings[key].items()}


def downloaded_splits(name: str, subset: str | None, revision: str | None) -> dict[str, list[str]]:
    """Each split's Arrow files in the `datasets` cache. One process downloads them for all that share our cache."""
    commit = _commit(name, revision)
    if commit is None:  # `datasets` then takes the copy that it has, or says what is wrong
        return _download(name, _builder(name, subset, revision))
    return cached(
        ("hub download", name, subset, commit),
        lambda _: _download(name, _builder_at(name, subset, commit)),
        still_valid=lambda splits: all(Path(file).is_file() for files in splits.values() for file in files),
    ).summary


def frozen_revision(files: Iterable[str]) -> str | None:
    """The commit of the files that are on the hub. One `revision` cannot name those of two data sets."""
    commits = {file.parts()[1] for file in files if isinstance(file, HubFile)}
    return commits.pop() if len(commits) == 1 else None


def _commit(name: str, revision: str | None) -> str | None:
    """The same for all of a run's ranks, even if the branch moves. None if the hub does not tell."""

    def ask() -> str | None:
        from huggingface_hub import HfApi

        try:
            return HfApi().dataset_info(name, revision=revision, expand=["sha"], timeout=100).sha
        except Exception:  # offline, or no such data set
            return None

    listings = current_listings()
    if (name, revision) not in listings:
        commit = listings[name, revision] = _undisturbed(name, ask)
        if commit:  # by which the frozen config will ask
            listings[name, commit] = commit
    return listings[name, revision]


def _builder(name: str, subset: str | None, revision: str | None) -> Any:
    import datasets

    return datasets.load_dataset_builder(name, subset, revision=revision)


def _builder_at(name: str, subset: str | None, commit: str) -> Any:
    def ask() -> Any:
        builder = _builder(name, subset, commit)
        if not builder.config.data_files:  # after any failure, `datasets` offers whichever commit it has downloaded
            raise Busy("its files could not be listed")
        return builder

    return _undisturbed(name, ask)


def _sizes(name: str, builder: Any) -> dict[str, list[tuple[str, int]]]:
    from huggingface_hub import HfFileSystem, constants

    splits = {str(split): list(map(str, urls)) for split, urls in builder.config.data_files.items()}
    folders = {url.rpartition("/")[0] for urls in splits.values() for url in urls}
    system = HfFileSystem(endpoint=constants.ENDPOINT, token=None)  # as `datasets` names it, to share its listing
    entries: list[Any] = _undisturbed(name, lambda: [entry for folder in folders for entry in system.ls(folder)])
    sizes = {f"hf://{entry['name']}": entry["size"] for entry in entries}
    return {split: [(url, sizes[url]) for url in urls] for split, urls in splits.items()}


def _download(name: str, builder: Any) -> dict[str, list[str]]:
    _undisturbed(name, builder.download_and_prepare)
    splits = builder.as_dataset(in_memory=False)
    return {str(split): [entry["filename"] for entry in rows.cache_files] for split, rows in splits.items()}


def _undisturbed(name: str, call: Callable[[], T]) -> T:
    """The outcome of a call during which the hub turned nothing away.

    The libraries retry some requests, raise after others, and take yet others to mean that a file is absent.
    """
    from huggingface_hub import get_session

    def attempt() -> T:
        refusals: list[Busy] = []

        def note(response: Any) -> None:
            refusals.extend(filter(None, [busy_response(response)]))

        hooks = get_session().event_hooks["response"]
        hooks.append(note)
        try:
            outcome = call()
        except Exception:
            if not refusals:
                raise
        finally:
            hooks.remove(note)
        if refusals:
            raise refusals[-1]
        return outcome

    return patiently(name, attempt)
