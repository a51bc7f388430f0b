import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from matplotlib.figure import Figure

from lmexp.compare import compare_runs, print_comparison, write_page
from lmexp.compare.charts import _draw_curves, mean_curve
from lmexp.compare.report import notes

MARKUP = '_<script>alert("x")<!-- [red] :smile: $\\x$ {{7*7}} 日本'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.charts = set(), [], {}
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if source := dict(attributes).get("src"):
            svg = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"), validate=True)
            self.charts[dict(attributes)["alt"]] = " ".join(" ".join(ElementTree.fromstring(svg).itertext()).split())

    def handle_data(self, data):
        self.text.append(data)


@pytest.fixture
def marked_up(write_run, sweep):
    for seed in (0, 1):
        write_run(2.0 + seed, seed, {"lr": 0.1, "note": MARKUP})
        write_run(3.0 + seed, seed, {"lr": 0.01, "note": "plain\x1b[2J"})
    write_run(7.0, 2, {"lr": 0.1, "note": MARKUP}, status="diverged", name=MARKUP)
    return sweep


def test_the_page_is_self_contained_and_markup_stays_text(marked_up, tmp_path):
    write_page(compare_runs([marked_up]), tmp_path / "new" / "page.html")
    page = Page(tmp_path / "new" / "page.html")
    assert not page.tags & {"script", "link"}
    assert MARKUP in page.text
    assert list(page.charts) == [
        "val/loss against tokens",
        "train/loss against tokens",
        "val/loss against lr",
        "val/loss against note",
    ]
    assert "$\\x$" in page.charts["val/loss against tokens"]


def test_the_console_shows_the_ranking_and_markup_stays_text(marked_up, capsys):
    print_comparison([marked_up])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert f"lr=0.1 note={MARKUP} 2 2.5000 0.71 -1.00 -1.00 to -1.00 better on shared seeds, 1 diverged" in lines
    assert "lr=0.01 note=plain\\x1b[2J 2 3.5000 0.71 ahead, but not clearly" in lines
    assert f"{MARKUP} 2 diverged 4 7.0000" in lines


def test_a_sweep_in_which_every_job_failed_still_has_a_page(write_run, sweep, tmp_path):
    for lr in (0.1, 10):
        write_run(None, 0, {"lr": lr}, status="failed", steps=0)
    write_page(compare_runs([sweep]), tmp_path / "page.html")
    assert any("nothing is ranked" in text for text in Page(tmp_path / "page.html").text)


def test_the_legend_accounts_for_every_group(write_run, sweep):
    for lr in range(23):
        write_run(2.0 + lr, 0, {"lr": lr})
    write_run(None, 1, {"lr": 0}, status="diverged")
    groups = compare_runs([sweep]).groups
    _draw_curves(axes := Figure().add_subplot(), [groups[-1], *groups[:-1]], "val/loss")
    lines, names = axes.get_legend_handles_labels()
    assert (names[0], names[-1]) == (" 1. lr=0 (1 diverged)", " 3 more")
    assert len({line.get_color() for line in lines}) == 21


def test_a_gap_over_fewer_seeds_than_the_means_is_explained(write_run, sweep):
    for seed in range(2):
        write_run(2.0, seed, {"a": "one"})
        write_run(1.9, seed, {"a": "other"})
    assert notes(compare_runs([sweep])) == []
    write_run(1.0, 2, {"a": "one"})
    assert "seeds differ" in notes(compare_runs([sweep]))[0]


def test_a_band_spans_the_seeds(write_run, sweep):
    for seed, loss in enumerate([1.0, 2.0, 6.0]):
        write_run(loss, seed, steps=2)
    curve = mean_curve(compare_runs([sweep]).groups[0].trials, "val/loss")
    assert curve.tolist() == [[100, 200], [4, 3], [2, 1], [7, 6]]


def test_a_single_point_has_a_bar_over_the_seeds(write_run, sweep):
    for seed, loss in enumerate([1.0, 2.0, 6.0]):
        write_run(loss, seed, steps=1)
    _draw_curves(axes := Figure().add_subplot(), compare_runs([sweep]).groups, "val/loss")
    assert [line.get_xydata().tolist() for line in axes.lines] == [[[100, 3]], [[100, 1], [100, 6]]]
