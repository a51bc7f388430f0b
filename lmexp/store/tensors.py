"""Read a torch distributed checkpoint entry by entry, without running any code stored in it."""

import io
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.planner import ReadItem

from lmexp.errors import UserError
from lmexp.shards import empty_like

INDEX_CLASSES = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class IndexUnpickler(pickle.Unpickler):
    """torch stores the index as a pickle, and a run from someone else may be given to `init_from`."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in INDEX_CLASSES.get(module, ()):
            raise UserError(f"A checkpoint's index asks for {module}.{name}, and loading it could run code.")
        return super().find_class(module, name)


class DataOnlyPlanner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.state_dict[read_item.dest_index.fqn] = torch.load(value, weights_only=True)


@dataclass(frozen=True)
class StoredTensors:
    """A `SavedState`."""

    path: Path
    index: dcp.Metadata
    stored_names: dict[str, str]  # by the name that readers ask for

    @classmethod
    def open(cls, path: Path) -> "StoredTensors":
        with (path / ".metadata").open("rb") as file:
            index = IndexUnpickler(file).load()
        return cls(path, index, {name: name for name in index.state_dict_metadata})

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        entries = ((name, self._entry(name)) for name in self.stored_names)
        return {name: tuple(each.size) if isinstance(each, dcp.TensorStorageMetadata) else () for name, each in entries}

    def under(self, prefix: str) -> "StoredTensors":
        names = self.stored_names.items()
        return replace(self, stored_names={n.removeprefix(prefix): s for n, s in names if n.startswith(prefix)})

    def where(self, keep: Callable[[str], bool]) -> "StoredTensors":
        return replace(self, stored_names={name: stored for name, stored in self.stored_names.items() if keep(name)})

    def __or__(self, other: "StoredTensors") -> "StoredTensors":
        return replace(self, stored_names=self.stored_names | other.stored_names)

    def read(self, name: str) -> Tensor:
        return self._load({name: self._blank(name, None)})[name]

    def read_like(self, templates: Mapping[str, Tensor]) -> dict[str, Any]:
        return self._load({name: self._blank(name, template) for name, template in templates.items()})

    def _entry(self, name: str) -> Any:
        return self.index.state_dict_metadata[self.stored_names[name]]

    def _blank(self, name: str, template: Tensor | None) -> Tensor | None:
        entry = self._entry(name)
        if not isinstance(entry, dcp.TensorStorageMetadata):
            return None
        if template is not None and template.shape == entry.size:
            return empty_like(template, entry.properties.dtype)
        return torch.empty(entry.size, dtype=entry.properties.dtype)

    def _load(self, blanks: dict[str, Any]) -> dict[str, Any]:
        # Below dcp.load, which would read the index again for every call.
        state = {self.stored_names[name]: blank for name, blank in blanks.items()}
        planner = DataOnlyPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(state, self.index)
        reader = dcp.FileSystemReader(self.path)
        reader.set_up_storage_reader(self.index, is_coordinator=False)
        reader.read_data(planner.create_local_plan(), planner).wait()
        return {name: planner.state_dict[self.stored_names[name]] for name in blanks}
