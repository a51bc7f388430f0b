import csv
import json
from pathlib import Path
from unittest.mock import Mock

import pytest

from lmexp.commands.compare import main
from lmexp.errors import UserError

FORMULA, TEX = '=HYPERLINK("x"),1', r"[a]--\input{b} 5% & $c_1^2$ <#~>"
FILES = {"--csv": "t.csv", "--latex": "t.tex", "--html": "t.html", "--figure": "f.pdf"}
BOTH = ["--metric", "val/loss", "--metric", "piqa/acc"]


@pytest.fixture(autouse=True)
def two_settings(write_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = {"data.path": str(tmp_path / "corpus")}
    Path("corpus").mkdir()
    for seed in (0, 1):
        write_run(2.0 + seed, seed, {"note": FORMULA, "shift": -1}, data)
        write_run(3.0 + seed, seed, {"note": TEX, "shift": 1}, data)


def test_the_csv_has_numbers_and_no_formula():
    main(["sweep", *BOTH, "--csv", "t.csv"])
    header, *rows = csv.reader(Path("t.csv").read_text().splitlines(), quoting=csv.QUOTE_NONNUMERIC)
    assert header == ["metric", "note", "shift", "n", "mean", "std", "gap", "low", "high", "verdict"]
    assert rows == [
        ["val/loss", f"'{FORMULA}", -1, 2, 2.5, 0.5**0.5, "", "", "", "best"],
        ["val/loss", TEX, 1, 2, 3.5, 0.5**0.5, 1, 1, 1, "worse"],
        ["piqa/acc", TEX, 1, 2, 3.5, 0.5**0.5, "", "", "", "best"],
        ["piqa/acc", f"'{FORMULA}", -1, 2, 2.5, 0.5**0.5, -1, -1, -1, "worse"],
    ]


def test_the_latex_table_has_a_column_for_each_metric_and_text_stays_text():
    main(["sweep", *BOTH, "--latex", "t.tex"])
    header, first, second = (line for line in Path("t.tex").read_text().splitlines() if line.endswith(r"\\"))
    assert header == r"note & shift & $n$ & val/loss $\downarrow$ & piqa/acc $\uparrow$ \\"
    assert first.endswith(r"& -1 & 2 & $\mathbf{2.5000 \pm 0.71}$ & $2.5000 \pm 0.71$ \\")
    assert second == (
        r"{[}a]{-}-\textbackslash{}input\{b\} 5\% \& \$c\_1\textasciicircum{}2\$ "
        r"\textless{}\#\textasciitilde{}\textgreater{} & 1 & 2 & $3.5000 \pm 0.71$ & $\mathbf{3.5000 \pm 0.71}$ \\"
    )


def test_files_are_written_though_the_reader_of_the_ranking_has_gone(monkeypatch):
    monkeypatch.setattr("lmexp.commands.compare.print_ranking", Mock(side_effect=BrokenPipeError))
    with pytest.raises(BrokenPipeError):
        main(["sweep", "--csv", "t.csv"])
    assert len(Path("t.csv").read_text().splitlines()) == 3


def test_several_metrics_end_with_one_table(capsys):
    main(["sweep", *BOTH])
    header, _, first, second = (" ".join(line.split()) for line in capsys.readouterr().out.strip().splitlines()[-4:])
    assert header == "settings val/loss piqa/acc"
    assert first.endswith("shift=-1 2.5000 ± 0.71 (n=2, best) 2.5000 ± 0.71 (n=2)")
    assert second.endswith("shift=1 3.5000 ± 0.71 (n=2) 3.5000 ± 0.71 (n=2, best)")


def test_a_direction_is_for_the_metric_before_it(capsys):
    main(["sweep", *BOTH, "--lower-is-better", "--metric", "train/loss", "--higher-is-better", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert [(each["metric"], each["higher_is_better"]) for each in (report, *report["other_metrics"])] == [
        ("val/loss", False),
        ("piqa/acc", False),
        ("train/loss", True),
    ]


@pytest.mark.parametrize(("name", "start"), [("f.pdf", b"%PDF"), ("f.PNG", b"\x89PNG"), ("f.svg", b"<?xml")])
def test_a_figure_has_the_format_of_its_suffix_and_replaces_an_earlier_one(name, start):
    main(["sweep", "--figure", name])
    one_panel = Path(name).read_bytes()
    main(["sweep", *BOTH, "--figure", name])
    assert one_panel.startswith(start) and Path(name).stat().st_size > len(one_panel)


@pytest.mark.parametrize("option", ["--csv", "--latex"])
def test_a_table_replaces_an_earlier_one(option):
    main(["sweep", option, "table"])
    main(["sweep", *BOTH, option, "table"])
    assert "piqa/acc" in Path("table").read_text()


@pytest.mark.parametrize(("option", "name"), FILES.items())
def test_no_file_replaces_another_or_becomes_an_input(option, name):
    paper = b"%PDF-1.5\n/PTEX.InfoDict << /Creator (lmexp compare) >>"
    Path(name).write_bytes(paper)
    places = {name: "would replace", f"corpus/{name}": "read as data", f"sweep/job00/code/{name}": "part of a run"}
    for place, reason in places.items():
        with pytest.raises(UserError, match=reason):
            main(["sweep", option, place])
    assert Path(name).read_bytes() == paper and not list(Path("corpus").iterdir())


def test_bad_names_are_refused_before_anything_is_written():
    with pytest.raises(UserError, match="a file of its own"):
        main(["sweep", "--csv", "t", "--latex", "new/../t"])
    with pytest.raises(UserError, match=r"use \.pdf, \.png, \.svg"):
        main(["sweep", "--csv", "t", "--figure", "f.docx"])
    assert not Path("t").exists()
