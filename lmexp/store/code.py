"""The user's own Python files: which ones a run imports, and the copy of them that it keeps."""

import ast
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from lmexp.store.files import PARTIAL, writing

PACKAGE = Path(__file__).parents[1]

Sources = dict[str, Path]
"""Files by their path below the folder that they are imported from."""


def checksum_of(files: Iterable[Path]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(file.read_bytes() for file in sorted(files)))


def checksums_of(sources: Sources) -> dict[str, str]:
    return {name: checksum_of([file]) for name, file in sorted(sources.items())}


def targets_in(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        for key, value in node.items():
            yield from [str(value)] if key == "_target_" else targets_in(value)


def import_roots(config: dict[str, Any]) -> list[Path]:
    """Where the config's components may come from, in the order of Python's search, less what is installed."""
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    roots = []
    for package in {target.partition(".")[0] for target in targets_in(config)} - {"lmexp", "auto"}:
        with suppress(ImportError, ValueError):  # building it will say what is wrong
            if spec := importlib.util.find_spec(package):
                roots += [Path(each).parent for each in spec.submodule_search_locations or [spec.origin or ""]]
    own = [root for root in sorted(roots) if root.is_absolute() and not any(map(root.is_relative_to, installed))]
    given = [Path(folder) for folder in config["run"]["import_paths"]]
    return list(dict.fromkeys([*filter(is_copy, given), *own, *given]))


def imported_sources(config: dict[str, Any]) -> Sources:
    """What the components have imported by now, and what their import statements name, even inside a function."""
    roots, sources = import_roots(config), Sources()
    waiting = [target.rpartition(".")[0] for target in targets_in(config)]
    for name, module in list(sys.modules.items()) if roots else []:
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str) and Path(file) in (
            root / each for root in roots for each in module_files(name)
        ):
            waiting.append(name)
    seen = set()
    while waiting:
        if (module_name := waiting.pop()) in seen or module_name.partition(".")[0] in ("", "lmexp"):
            continue
        seen.add(module_name)
        waiting.append(module_name.rpartition(".")[0])
        for name, file in locate_sources(module_files(module_name), roots).items():
            sources[name] = file
            waiting += _imports_of(file, package=".".join(Path(name).parent.parts))
    return sources


def locate_sources(names: Iterable[str], roots: list[Path]) -> Sources:
    """Those that exist, each in the first folder that has it."""
    return {name: root / name for root in reversed(roots) for name in names if (root / name).is_file()}


def copy_path(owner: Path, checksums: Mapping[str, str]) -> Path:
    """Named after its contents, so that each version that has trained the run has a copy."""
    return owner / "code" / xxhash.xxh32_hexdigest(repr(sorted(checksums.items())).encode())


def is_copy(folder: Path) -> bool:
    return folder.parent.name == "code" and (folder.parents[1] / "provenance.json").exists()


def write_copy(sources: Sources, folder: Path) -> None:
    if not sources or folder.exists():
        return
    partial = folder.with_name(PARTIAL + folder.name)
    with writing(folder):
        for name, file in sources.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).write_bytes(file.read_bytes())
        partial.rename(folder)


def module_files(module: str) -> list[str]:
    stem = module.replace(".", "/")
    return [f"{stem}.py", f"{stem}/__init__.py"]


def _imports_of(file: Path, package: str) -> list[str]:
    """Modules, and names that may be modules."""
    names = []
    with suppress(SyntaxError, ValueError, ImportError):  # in a file that may never be imported
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{module}.{alias.name}" for alias in node.names]
    return names
