import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from lmexp.errors import UserError
from lmexp.scaling import read_results, study_of
from tests.experiments import read_result
from tests.scaling.simulated import pairs, runs, write_table

HOSTILE = "<img src=x onerror=document.body.remove()> $x^$ [bold]"
COLUMNS = ["variant", "parameters", "tokens", "loss", "seed", "flops", "seconds"]
NUMBERS = {"delimiter": ",", "quotechar": '"', "usecols": (1, 2, 3)}
PROBE = """<script>addEventListener("load", () => document.body.textContent = JSON.stringify({
    widths: [...document.images].map(image => image.naturalWidth),
    verdict: document.querySelector("p").innerText,
    heading: document.querySelector("h2").innerText,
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
    assert output.startswith(f"Baseline is worse than {HOSTILE}: its compute multiplier is 0.")
    assert re.search(r"The best run of 1e\+20 FLOPs.* \* ", output)
    assert "Did you mean Baseline?" in lmexp("scaling", table, "--baseline", "Baselin", status=2).output


@pytest.mark.full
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
    assert len(seen["widths"]) == 4 and min(seen["widths"]) > 400
    assert (seen["heading"], seen["fetched"], seen["overflows"]) == (HOSTILE, 0, False)
    assert seen["verdict"].startswith(f"{HOSTILE} is better than the baseline")


def test_a_table_as_a_spreadsheet_saves_it(table):
    clean = read_results(table)
    header, *rows = table.read_text().splitlines()
    rows[-1] = rows[-1].upper()
    saved = table.with_name("SAVED.CSV")
    saved.write_bytes(("\ufeff" + "\r\n".join([header.upper().replace(",", ", "), "", *rows, ",,,", ""])).encode())
    assert read_results(saved) == clean


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("runs.tsv", lambda text: text.replace(",", "\t")),
        ("runs.csv", lambda text: text.replace("variant,", "Model,")),
        ("runs.csv", lambda text: text.replace("Baseline", "Ｂaseline", 1)),
        ("runs.csv", lambda text: text + "Total,9e6,9e7,100\n"),
        ("runs.csv", lambda text: text + ",TOTAL,9e7,\n"),
        ("runs.csv", lambda text: text + "Average,4e5,3e6,2.1\n"),
        ("runs.csv", lambda text: text + ",{},{},{}\n".format(*np.loadtxt(text.splitlines()[1:], **NUMBERS).sum(0))),
    ],
)
def test_a_table_as_people_keep_it(table, name, change):
    clean = read_results(table)
    table.with_name(name).write_text(change(table.read_text()))
    assert read_results(table.with_name(name)) == clean


def test_a_column_that_only_names_sizes_is_no_variant_and_an_unknown_one_is_asked_about(table):
    points = runs("baseline", np.random.default_rng(0))
    write_table(table, [each._replace(size=f"{each.parameters / 1e3:g}k") for each in points], [*COLUMNS[1:4], "size"])
    table.write_text(table.read_text().replace("size", "model"))
    assert list(read_results(table).by_variant) == ["baseline"]
    write_table(table, points + runs("idea", np.random.default_rng(1)))
    table.write_text(table.read_text().replace("variant", "norm"))
    with pytest.raises(UserError, match="the column 'norm' may name variants"):
        read_results(table)


def test_a_table_with_seeds_is_compared_pair_by_pair_by_flops_and_by_seconds(lmexp, table):
    draw = np.random.default_rng(0)
    write_table(table, pairs("baseline", draw) + pairs("idea", draw, lambda *_: 1.2, time=1.5), COLUMNS)
    _, idea = lmexp("scaling", table, "--json").json["fits"]
    assert (idea["compute_multiplier"], idea["time_multiplier"]) == pytest.approx((1.2, 0.8), rel=0.02)
    assert (idea["verdict"], idea["time_verdict"], idea["size_trend"]) == ("better", "worse", "none found")
    assert [each["parameters"] for each in idea["by_size"]] == [5e4, 1e5, 2e5]
    assert "the verdict differs: worse" in lmexp("scaling", table).stdout.splitlines()[0]


def test_a_sweep_over_the_rate_is_not_averaged(table):
    table.write_text("variant,lr,parameters,tokens,loss\na,0.1,1e6,1e7,3\nb,0.1,1e6,1e7,3\na,0.4,1e6,1e7,3.2\n")
    with pytest.raises(UserError, match=r"runs.csv:4: .*runs.csv:2, and another lr"):
        read_results(table)


@pytest.mark.parametrize("loss", [7.9, np.nan])
@pytest.mark.parametrize(("name", "verdict"), [("baseline", "better"), ("idea", "unstable")])
def test_a_run_that_diverged_is_no_data_and_is_not_forgotten(table, loss, name, verdict):
    draw = np.random.default_rng(0)
    points = pairs("baseline", draw) + pairs("idea", draw, lambda *_: 1.3)
    last = max(index for index, each in enumerate(points) if each.variant == name)
    points[last] = points[last]._replace(loss=loss)
    study = study_of(read_results(write_table(table, points, COLUMNS)))
    assert (study.verdicts["idea"].words, study.verdicts["idea"].multiplier.value) == (
        verdict,
        pytest.approx(1.3, 0.02),
    )
    assert f"runs of {name} that diverged" in study.warnings[0]


def test_fewer_parameters_earn_nothing_unless_they_cost_less(lmexp, table):
    draw = np.random.default_rng(0)
    tied = [each._replace(parameters=each.parameters - 2e4) for each in pairs("tied", draw)]
    write_table(table, pairs("baseline", draw) + tied, COLUMNS)
    assert lmexp("scaling", table, "--json").json["fits"][1]["compute_multiplier"] == pytest.approx(1, abs=0.02)
    write_table(table, pairs("baseline", draw) + tied, COLUMNS[:5])
    assert "Add a flops column" in lmexp("scaling", table, status=None).output
    assert "tied" in read_results(table).withheld


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("parameters,tokens\n1,2\n", r"runs.csv:2: there is no column 'loss'"),
        ("parameters,tokens,loss\n1,2,3\n70M,2,3\n", r"runs.csv:3: parameters is '70M'"),
        ("parameters,tokens,loss\n1,2,nan\n", r"runs.csv:2: loss is 'nan'"),
        ("parameters,tokens,loss\n1,-2,3\n", r"runs.csv:2: tokens is '-2'"),
        ("parameters,tokens,loss,variant\n1,2,3,\n", r"runs.csv:2: the variant is empty"),
        ("parameters,tokens,loss\n", "has no rows"),
        ("parameters,tokens,loss,flops\n1,2,3,\n", r"runs.csv:2: flops is ''"),
        pytest.param("parameters,tokens,loss\n" + "1,2,3\n" * 5001, "over 5,000 rows", id="too long"),
    ],
)
def test_a_bad_table(table, text, message):
    table.write_text(text)
    with pytest.raises(UserError, match=message):
        read_results(table)


@pytest.mark.full
def test_a_folder_of_runs_is_sorted_into_variants(lmexp, small):
    def train(name, *overrides):
        lmexp(*small, "train.steps=2", "optimizer=sgd", *overrides, f"run.dir=runs/{name}")
        return read_result(lmexp.folder / "runs" / name)["metrics"].get("val/loss")

    losses = [train("slow", "optimizer.lr=0.001"), train("fast", "optimizer.lr=0.3"), train("wide", "model.width=48")]
    other = train("relu", "model.activation=relu")
    train("paused", "model.width=64", "train.stop_at=1")
    results = read_results(lmexp.folder / "runs")
    points, warnings = results.points, results.warnings
    assert [(point.variant, point.loss) for point in points] == [
        ("model.activation=swiglu", min(losses[:2])),
        ("model.activation=swiglu", losses[2]),
        ("model.activation=relu", other),
    ]
    assert "paused (stopped)" in warnings[0] and "the best is used" in warnings[1]
    for name, unstable in (("slow", set()), ("relu", {"model.activation=relu"})):  # only the second rate is judged
        result = lmexp.folder / "runs" / name / "result.json"
        result.write_text((finished := result.read_text()).replace('"finished"', '"diverged"'))
        assert read_results(lmexp.folder / "runs").unstable == unstable
        result.write_text(finished)
    train("mqa", "model.kv_heads=1")
    assert "differ in model.kv_heads" in lmexp("scaling", "runs", status=2).output
    train("mqa_scored_less", "eval.loss.limit=1")
    assert "do not compare" in lmexp("scaling", "runs", status=2).output
