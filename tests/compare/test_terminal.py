import re
import sys
from collections import Counter

import pytest

from lmexp.commands import compare, runs

METRICS = [f"--metric={name}" for name in ("val/loss", "train/loss", "val/bits_per_byte", "piqa/acc")]


@pytest.fixture
def wide_sweep(write_run, sweep):
    for index, (lr, decay) in enumerate([(0.000125, 0.015), (0.0005, 0.015), (0.0005, 0.125)]):
        for seed in (0, 1):
            typed = {"optimizer.adamw.lr": lr, "optimizer.adamw.weight_decay": decay, "schedule.decay_fraction": lr * 9}
            name = ",".join(f"{key}={value}" for key, value in typed.items()) if seed else f"job{index}"
            value = (1 + index + seed * index / 7) / 1e4
            write_run(value, seed, typed, {"run.metric": "val/loss"}, name=name, time="2026-01-01")
    write_run(7.0, 2, typed, {"run.metric": "val/loss"}, name="a_long_name_" * 5, status="diverged", time="2026-01-02")
    return str(sweep)


def printed(command, arguments, columns, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns or 80))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: bool(columns))
    command.main(arguments)
    return re.sub(r"\x1b\[\d*m|─", "", capsys.readouterr().out)


@pytest.mark.parametrize("columns", [60, 80, 120])
@pytest.mark.parametrize(("command", "flags"), [(runs, []), (compare, METRICS)])
def test_a_terminal_shows_every_figure_and_setting_whole(command, flags, columns, wide_sweep, capsys, monkeypatch):
    piped, shown = (printed(command, [wide_sweep, *flags], each, capsys, monkeypatch) for each in (None, columns))
    assert max(map(len, shown.splitlines())) <= columns < max(map(len, piped.splitlines()))
    whole, kept = (Counter(re.findall(r"[^\s,/]+(?: (?:to|±) [-+\d]\S+)?", each)) for each in (piped, shown))
    assert not whole - kept


def test_forks_are_listed_in_one_table_with_short_paths(write_run, sweep, capsys, monkeypatch):
    fork = {"run.metric": "val/loss", "fork_from": f"{sweep.parent}/runs/the_parent/checkpoints/step_40"}
    for name in "ab":
        write_run(2.0, 0, {"data.path": f"{sweep.parent}/{name}.txt"}, fork, name=name, time="2026-01-01")
    monkeypatch.chdir(sweep.parent)
    *_, row, settings = printed(runs, ["sweep"], 80, capsys, monkeypatch).strip().splitlines()
    assert row.split() == ["sweep/b", "finished", "4", "val/loss", "2.0000"]
    assert settings.split() == ["fork_from=runs/the_parent/checkpoints/step_40", "data.path=b.txt"]


def test_a_pipe_gets_a_line_for_each_run_with_each_setting_once(wide_sweep, capsys, monkeypatch):
    _header, *lines = filter(None, printed(runs, [wide_sweep], None, capsys, monkeypatch).splitlines())
    assert [line.split()[1] for line in lines] == ["finished"] * 6 + ["diverged"]
    assert all(line.count("optimizer.adamw.lr=") == line.count("seed=") == 1 for line in lines)
