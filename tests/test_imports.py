"""`make lint` runs this. import-linter leaves out the imports under TYPE_CHECKING, as its layers need it to."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp
import pytest


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count."""
    graph = grimp.build_graph("lmexp", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(f"These files import each other in a circle: {' -> '.join(reversed(error.args[1]))}", pytrace=False)


def imports_in(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', None) or ''}.{alias.name}".lstrip(".") for alias in node.names)


def test_nothing_imports_a_test_module_or_a_conftest():
    """Shared setup is a fixture. Functions and constants go in a plain module, such as `tuning/support.py`."""
    files = list(Path(__file__).parent.rglob("*.py"))
    private = {path.stem for path in files if path.match("test_*.py")} | {"conftest"}
    assert [f"{path}: {name}" for path in files for name in imports_in(path) if private & set(name.split("."))] == []
