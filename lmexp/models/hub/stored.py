"""Open a file's tensors without reading them or running any code."""

import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lmexp.errors import UserError


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


class StoredWeights:
    """The `Weights` protocol over tensors that are still on disk."""

    def __init__(self, tensors: dict[str, StoredTensor]) -> None:
        self.tensors = tensors
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}

    def read(self, name: str) -> Tensor:
        return self.tensors[name].read()


def open_tensors(path: Path) -> dict[str, StoredTensor]:
    """Each read maps the file anew, so that the pages of tensors already used do not stay resident."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                shapes = {key: file.get_slice(key).get_shape() for key in file.offset_keys()}
        else:
            shapes = {key: tensor.shape for key, tensor in _load_pickled(path).items()}
    except (SafetensorError, RuntimeError, OSError) as error:
        raise UserError(
            f"{path} is cut short, is a Git LFS pointer or is in an unknown format: fetch it again. "
            f"({str(error).splitlines()[0]})"
        ) from None
    return {key: StoredTensor(tuple(shape), partial(_read_tensor, path, key)) for key, shape in shapes.items()}


def _read_tensor(path: Path, key: str) -> Tensor:
    if path.suffix != ".safetensors":
        return _load_pickled(path)[key].detach()
    with safe_open(path, "pt") as file:
        return file.get_tensor(key)


def _load_pickled(path: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise UserError(f"{path} holds objects whose loading could run code: save only its tensors.") from None
    if not isinstance(content, dict) or not all(isinstance(value, Tensor) for value in content.values()):
        raise UserError(f"{path} should hold a flat dictionary of tensors.")
    return content
