"""From Python, a message names functions and their arguments, and never a flag."""

import ast
import re
from pathlib import Path

import pytest

import lmexp
from lmexp.console import warn
from lmexp.errors import UserError, advice_in_python, for_the_caller
from tests.experiments import read_result

PACKAGE = Path(lmexp.__file__).parent
ONLY_IN_COMMANDS = ("commands/", "scaling/", "verify/", "compare/", "plan/fitting.py", "launch/sweep.py")
SHELL = re.compile(r"(?<!\S)(--[a-z]|-m\b)|(?<!command )`lmexp [a-z]|command line|(epeat the|same) command")


def messages():
    """The strings that are raised or warned of, in the parts between their gaps."""
    for file in PACKAGE.rglob("*.py"):
        if file.relative_to(PACKAGE).as_posix().startswith(ONLY_IN_COMMANDS):
            continue
        for call in ast.walk(ast.parse(file.read_text())):
            if isinstance(call, ast.Call) and re.search("Error$|^warn", getattr(call.func, "id", "")):
                parts = (each.value for each in ast.walk(call) if isinstance(each, ast.Constant))
                yield from (each for each in parts if isinstance(each, str))


def test_no_message_of_the_package_keeps_a_flag_or_a_command():
    written = [each for each in messages() if SHELL.search(each)]
    with advice_in_python():
        assert written and [each for each in map(for_the_caller, written) if SHELL.search(each)] == []


def test_the_call_that_an_error_suggests_works(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = [*small, "train.steps=1", 'run.dir="it\'s a run"']
    lmexp.train(*first)
    with pytest.raises(UserError, match="different experiment") as caught:
        lmexp.train(*first, "train.steps=2")
    (call,) = re.findall(r"lmexp\.fork\(.*\)", str(caught.value))
    assert read_result(eval(call, {"lmexp": lmexp, "overrides": ["train.steps=2"]}).path)["step"] == 2

    with pytest.raises(UserError, match="name one with step=N,"):
        lmexp.load("it's a run", step=7)
    with pytest.raises(UserError, match=r"^adapter=True takes"):
        lmexp.export("it's a run", "out", adapter=True)


@pytest.mark.parametrize(
    ("shell", "python"),
    [
        ("add --config-dir '/my code' --config-dir a/b instead.", "add config_dir=['/my code', 'a/b'] instead."),
        (
            "To go on: lmexp fork /a --step 3 --config-dir=mine 'run.name=b c'\nOr: lmexp resume /a",
            "To go on: lmexp.fork('/a', 'run.name=b c', step=3, config_dir=['mine'])\nOr: lmexp.resume('/a')",
        ),
        ("runs/a--step holds '--adapter', and says: lmexp train isn't",) * 2,
    ],
)
def test_a_warning_is_in_the_callers_terms(shell, python, capsys):
    with advice_in_python():
        warn(shell)
    warn(shell)
    assert capsys.readouterr().err == f"warning: {python}\nwarning: {shell}\n"
