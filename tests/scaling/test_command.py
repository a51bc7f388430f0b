import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from lmexp.errors import UserError
from lmexp.scaling import read_points
from tests.experiments import read_result
from tests.scaling.simulated import runs, write_table

HOSTILE = "<img src=x onerror=document.body.remove()> $x^$ [bold]"
PROBE = """<script>addEventListener("load", () => document.body.textContent = JSON.stringify({
    widths: [...document.images].map(image => image.naturalWidth),
    cells: [...document.querySelectorAll("table")[0].rows[1].cells].map(cell => cell.innerText),
    fetched: performance.getEntriesByType("resource").length,
    overflows: document.documentElement.scrollWidth > innerWidth,
}).replaceAll("<", "\\\\u003c").replaceAll(">", "\\\\u003e"))</script>"""


@pytest.fixture
def table(tmp_path):
    draw = np.random.default_rng(0)
    return write_table(tmp_path / "runs.csv", runs(HOSTILE, draw, multiplier=lambda _: 2) + runs("Baseline", draw))


def test_the_report(lmexp, table):
    baseline, idea = lmexp("scaling", table, "--json").json["fits"]
    assert (baseline["name"], baseline["compute_multiplier"], idea["name"]) == ("Baseline", 1, HOSTILE)
    assert idea["compute_multiplier"] == pytest.approx(2, rel=0.1)
    output = lmexp("scaling", table, "--baseline", HOSTILE, "--budget", "1e20").output
    assert f"against {HOSTILE}" in output and "worse" in output
    assert re.search(r"The best run of 1e\+20 FLOPs.* \* ", output)
    smallest = [each.loss for each in read_points(table)[0] if each.variant == "Baseline" and each.parameters == 5e4]
    assert " ".join(f"{loss:.4f}" for loss in smallest) in " ".join(output.split())
    assert "Did you mean Baseline?" in lmexp("scaling", table, "--baseline", "Baselin", status=2).output


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page_in_a_browser(lmexp, table, tmp_path):
    lmexp("scaling", table, "--html", "page.html")
    page = tmp_path / "page.html"
    page.write_text(page.read_text() + PROBE)
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking", "disable-sync"]
    flags += [
        "disable-component-update",
        "host-resolver-rules=MAP * ~NOTFOUND",
        f"user-data-dir={tmp_path / 'profile'}",
    ]
    flags += ["disable-dev-shm-usage", "dump-dom", *["no-sandbox"] * (os.geteuid() == 0)]
    command = ["chromium", *(f"--{flag}" for flag in flags), page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    seen = json.loads(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1])
    assert len(seen["widths"]) == 3 and min(seen["widths"]) > 400
    assert (seen["cells"][0], seen["cells"][-1], seen["fetched"], seen["overflows"]) == (HOSTILE, "better", 0, False)


def test_a_table_as_a_spreadsheet_saves_it(table):
    clean = read_points(table)
    header, *rows = table.read_text().splitlines()
    rows[-1] = rows[-1].upper()
    saved = table.with_name("SAVED.CSV")
    saved.write_bytes(("\ufeff" + "\r\n".join([header.upper().replace(",", ", "), "", *rows, ",,,", ""])).encode())
    assert read_points(saved) == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("parameters,tokens\n1,2\n", r"runs.csv:2: there is no column 'loss'"),
        ("parameters,tokens,loss\n1,2,3\n70M,2,3\n", r"runs.csv:3: parameters is '70M'"),
        ("parameters,tokens,loss\n1,2,nan\n", r"runs.csv:2: loss is 'nan'"),
        ("parameters,tokens,loss\n1,-2,3\n", r"runs.csv:2: tokens is '-2'"),
        ("parameters,tokens,loss,variant\n1,2,3,\n", r"runs.csv:2: the variant is empty"),
        ("parameters,tokens,loss\n", "has no rows"),
    ],
)
def test_a_bad_table(table, text, message):
    table.write_text(text)
    with pytest.raises(UserError, match=message):
        read_points(table)


@pytest.mark.slow
def test_a_folder_of_runs_is_sorted_into_variants(lmexp, small):
    def train(name, *overrides):
        lmexp(*small, "train.steps=2", "optimizer=sgd", *overrides, f"run.dir=runs/{name}")
        return read_result(lmexp.folder / "runs" / name)["metrics"].get("val/loss")

    losses = [train("slow", "optimizer.lr=0.001"), train("fast", "optimizer.lr=0.3"), train("wide", "model.width=48")]
    other = train("relu", "model.activation=relu")
    train("paused", "model.width=64", "train.stop_at=1")
    points, warnings = read_points(lmexp.folder / "runs")
    assert [(point.variant, point.loss) for point in points] == [
        ("model.activation=swiglu", min(losses[:2])),
        ("model.activation=swiglu", losses[2]),
        ("model.activation=relu", other),
    ]
    assert "paused (stopped)" in warnings[0] and "the best is used" in warnings[1]
    train("mqa", "model.kv_heads=1")
    assert "differ in model.kv_heads" in lmexp("scaling", "runs", status=2).output
    train("mqa_scored_less", "eval.loss.limit=1")
    assert "do not compare" in lmexp("scaling", "runs", status=2).output
