"""Hub data sets, through the real libraries and against a stand-in for the server."""

import gzip
import io
import json
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import yaml

from lmexp.config import compose
from lmexp.data import Bytes, Text
from lmexp.data.io import hub_file
from lmexp.data.io.hub_file import time_asked_for
from lmexp.run import Run
from tests.data.hub_server import Hub
from tests.data.support import joined, read_on_ranks
from tests.experiments import assert_identical, read_result, wait_until
from tests.harness import on_ranks

AT_ONCE = {"Retry-After": "0"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        for name, value in server.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()


def afresh(function, *arguments):
    """In a new process, since the libraries read their endpoint when they are imported."""
    return on_ranks(1, function, *arguments)[0]


def texts_of(path):
    return [f"{path} {number};" for number in range(20)]


def contents(path, column="text"):
    """A file whose documents spell its path."""
    rows = [{column: text, "url": "x"} for text in texts_of(path)]
    if path.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data := io.BytesIO(), row_group_size=7)
        return data.getvalue()
    if path.endswith((".csv", ".txt")):
        return "\n".join([column, *texts_of(path)]).encode()
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    return gzip.compress(lines, mtime=0) if path.endswith(".gz") else lines


def repository(paths, configs=None, column="text"):
    """`configs` gives each subset's pattern for each split, as a data set's card does."""
    files = {path: contents(path, column) for path in paths}
    if configs is not None:
        listed = [
            {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in splits.items()]}
            for name, splits in configs.items()
        ]
        files["README.md"] = (
            f"---\n{yaml.safe_dump({'configs': listed} if listed else {'license': 'mit'})}---\n".encode()
        )
    return files


def numbered(pattern, count):
    return [pattern.format(index) for index in range(count)]


def by_prefix(folder, *splits):
    return {split: f"{folder}/{split}-*" for split in splits}


# The files that train, that validate and that do neither, and the card's subsets. Long series are cut short.
LAYOUTS = {
    "tiny_shakespeare": (["train.csv"], [], ["test.csv", "input.txt"], {}),
    "wikitext103": (
        numbered("wikitext-103-raw-v1/train-{:05}-of-00002.parquet", 2),
        ["wikitext-103-raw-v1/validation-00000-of-00001.parquet"],
        [
            "wikitext-103-raw-v1/test-00000-of-00001.parquet",
            *(f"wikitext-103-v1/{split}-00000-of-00001.parquet" for split in ("test", "train", "validation")),
        ],
        {name: by_prefix(name, "test", "train", "validation") for name in ("wikitext-103-raw-v1", "wikitext-103-v1")},
    ),
    "openwebtext": (
        numbered("plain_text/train-{:05}-of-00080.parquet", 3),
        [],
        [],
        {"plain_text": by_prefix("plain_text", "train")},
    ),
    "bookcorpus": (numbered("plain_text/train/{:04}.parquet", 3), [], [], None),
    "tinystories": (
        numbered("data/train-{:05}-of-00004-2d5a1467fff1081b.parquet", 4),
        ["data/validation-00000-of-00001-869c898b519ad725.parquet"],
        ["TinyStories-train.txt", "TinyStories-valid.txt"],
        {"default": by_prefix("data", "train", "validation")},
    ),
    "fineweb": (
        numbered("sample/10BT/{:03}_00000.parquet", 3),
        [],
        ["sample/100BT/000_00000.parquet", *numbered("data/CC-MAIN-2024-10/000_{:05}.parquet", 120)],
        {"default": {"train": "data/*/*"}, **{f"sample-{n}BT": {"train": f"sample/{n}BT/*"} for n in (10, 100)}},
    ),
    "climbmix": (numbered("shard_{:05}.parquet", 3), [], [], {}),
    "c4": (
        numbered("en/c4-train.{:05}-of-01024.json.gz", 3),
        numbered("en/c4-validation.{:05}-of-00008.json.gz", 2),
        [f"en.noclean/c4-{split}.00000-of-00064.json.gz" for split in ("train", "validation")],
        {
            name: {split: f"{name}/c4-{split}.*.json.gz" for split in ("train", "validation")}
            for name in ("en", "en.noclean")
        },
    ),
}


def documents_of_presets():
    """Those that train and those that validate."""
    found = {}
    for preset in LAYOUTS:
        whole = ["data.val_fraction=0", "data.shards=1", "data.seq_len=256"]
        dataset = Run(compose([f"data={preset}", "tokenizer=bytes", *whole])).dataset
        if dataset.rows_per_epoch:
            train = joined(dataset.train)
        else:
            rows, _ = read_on_ranks(dataset.train, 1, batch_size=40)
            train = [id_ for row in rows for id_ in row[0]]
        found[preset] = [
            set(Bytes().decode(ids).split("<|endoftext|>")[:-1])
            for ids in (train, joined(dataset.validation) if len(dataset.validation) else [])
        ]
    return found


@pytest.mark.full
def test_each_preset_reads_its_own_files_and_no_others(hub):
    expected = {}
    for preset, (train, validation, others, configs) in LAYOUTS.items():
        data = compose([f"data={preset}"])["data"]
        files = repository(train + validation + others, configs, "Text" if preset == "tiny_shakespeare" else "text")
        hub.push(data["path"], files, "refs/convert/parquet" if preset == "bookcorpus" else "main")
        expected[preset] = [{text for path in paths for text in texts_of(path)} for paths in (train, validation)]
    assert afresh(documents_of_presets) == expected


FILES = ["data/train-0.parquet", "data/train-1.parquet", "data/validation-0.parquet"]


def push_corpus(hub, name="org/corpus", paths=FILES):
    return hub.push(name, repository(paths, {"default": by_prefix("data", "train", "validation")}))


def first_rows(run):
    rows, _ = read_on_ranks(run.dataset.train, 5, batch_size=4)
    return rows, run.fingerprints, run.config["data"]


def launch(overrides):
    run = Run(compose(overrides))
    return first_rows(run), pickle.dumps(run)


def rank(pickled):
    return first_rows(pickle.loads(pickled))


@pytest.mark.full
def test_ranks_of_a_mix_read_the_launchers_commits_on_any_node(hub, tmp_path, monkeypatch):
    commit, _ = push_corpus(hub, "org/streamed"), push_corpus(hub, "org/downloaded")
    mix = ["data=mix", "data.seq_len=16", "data.sources.streamed.streaming=true"]
    for name in ("streamed", "downloaded"):
        source = f"data.sources.{name}"
        mix += [f"+data@{source}=text", f"{source}.path=org/{name}", f"{source}.val_split=validation"]
    expected, run = afresh(launch, mix)
    assert expected[2]["sources"]["streamed"]["revision"] == commit
    for name in ("streamed", "downloaded"):
        push_corpus(hub, f"org/{name}", [*FILES, "data/train-2.parquet"])

    hub.requests.clear()
    assert afresh(rank, run) == expected
    assert hub.api_calls() == []

    for name, value in hub.environment(tmp_path / "another node").items():
        monkeypatch.setenv(name, value)
    assert afresh(rank, run) == expected
    assert not [path for path in hub.api_calls() if "streamed" in path]


def load_many_times(folder, count, streaming):
    """Each time with empty caches."""
    import datasets
    import huggingface_hub

    time.sleep = lambda _: None  # the libraries add a second to each wait
    outcomes = []
    for index in range(count):
        os.environ["LMEXP_CACHE"] = huggingface_hub.constants.HF_HUB_CACHE = str(folder / str(index))
        datasets.config.HF_DATASETS_CACHE = folder / str(index)
        huggingface_hub.HfFileSystem.clear_instance_cache()
        huggingface_hub.get_session().get(os.environ["HF_ENDPOINT"] + "/again")
        dataset = Text(path="org/corpus", val_split="validation", streaming=streaming).load(Bytes())
        outcomes.append(dataset.fingerprints)
    return outcomes


@pytest.mark.full
@pytest.mark.parametrize("streaming", [True, False])
def test_whichever_request_is_turned_away_the_data_is_the_same(hub, tmp_path, streaming):
    push_corpus(hub)
    [expected] = afresh(load_many_times, tmp_path / "calm", 1, streaming)
    count, refused = len(hub.requests) - 1, []
    hub.requests.clear()

    def refuse(method, path):
        """The first request of the first load, the second of the second, and so on."""
        starts = [index for index, request in enumerate(hub.requests) if request[1] == "/again"]
        if len(hub.requests) - 1 - starts[-1] == len(starts):
            refused.append(path)
            return (429, 500, 502, 503)[len(starts) % 4], AT_ONCE
        return None

    hub.refuse = refuse
    assert afresh(load_many_times, tmp_path / "busy", count, streaming) == [expected] * count
    assert len(refused) == count > 5


def test_the_wait_is_what_the_hub_asks_for():
    assert time_asked_for({"retry-after": "7"}, 100) == 107
    assert time_asked_for({"retry-after": "Thu, 01 Jan 1970 00:02:00 GMT"}, 100) == 120
    assert time_asked_for({"ratelimit": '"api";r=0;t=55', "retry-after": "7"}, 100) == 155
    assert time_asked_for({"ratelimit": '"api";r=10;t=55', "retry-after": "soon"}, 100) is None


def read_in_small_blocks(path):
    hub_file.BLOCK_BYTES = 100
    return read_on_ranks(Text(path=path, streaming=True, seq_len=16).load(Bytes()).train, 4, batch_size=16)


@pytest.mark.full
def test_files_on_the_hub_read_like_local_ones_through_a_lost_connection(hub, tmp_path):
    paths = ["train-0.parquet", "train-1.jsonl", "train-2.jsonl.gz"]
    hub.push("org/corpus", repository(paths[:1]))
    hub.push("org/lines", repository(paths[1:]))
    for name, own in (("org/corpus", paths[:1]), ("org/lines", paths[1:])):
        for path in own:
            (tmp_path / path).write_bytes(contents(path))
        hub.refuse = lambda *_: (0, {}) if sum(bool(span) for *_, span in hub.requests) == 9 else None
        local = Text(path=[str(tmp_path / path) for path in own], streaming=True, seq_len=16).load(Bytes())
        assert afresh(read_in_small_blocks, name) == read_on_ranks(local.train, 4, batch_size=16)


@pytest.fixture
def streamed(hub, small):
    push_corpus(hub)
    stream = ["data.path=org/corpus", "data.streaming=true", "data.val_split=validation", "data.shards=2"]
    return [*small, *stream, "train.steps=60"]


@pytest.mark.full
def test_a_stream_outlasts_a_short_outage_and_saves_in_a_long_one(hub, lmexp, streamed):
    def outage(run, step, headers, requests=1000):
        metrics, answers = lmexp.folder / run / "metrics.jsonl", iter([(502, headers)] * requests)
        hub.refuse = lambda *_: metrics.exists() and metrics.read_text().count("\n") >= step and next(answers, None)
        return answers

    unused = outage("whole", 5, AT_ONCE, requests=3)
    lmexp(*streamed, "run.dir=whole")
    assert list(unused) == []
    outage("parts", 5, AT_ONCE)
    output = lmexp(*streamed, "run.dir=parts", status=1).output
    assert "HTTP 502" in output and "Saved step" in output

    push_corpus(hub, paths=[*FILES, "data/train-2.parquet"])  # which the frozen revision leaves out
    outage("parts", 30, {"RateLimit": '"resolvers";r=0;t=500'})
    waiting = lmexp.start("resume", "parts")
    wait_until(lambda: any("Asking again in 500 s" in log.read_text() for log in waiting.logs.iterdir()))
    os.kill(waiting.pid, signal.SIGTERM)
    waiting.wait(143)
    assert read_result(lmexp.folder / "parts")["status"] == "stopped"

    outage("parts", 0, {}, requests=0)
    lmexp("resume", "parts")
    assert_identical(lmexp.folder / "parts", lmexp.folder / "whole")


@pytest.mark.full
def test_two_fresh_ranks_list_no_more_than_one_process(hub, streamed, tmp_path):
    afresh(launch, streamed)
    alone = hub.api_calls()
    hub.requests.clear()
    # Each rank has caches of its own, as on another node.
    (tmp_path / "rank.py").write_text(
        "import os\nfrom lmexp.commands import main\n"
        "for name in ('HF_HOME', 'LMEXP_CACHE'):\n    os.environ[name] += os.environ['RANK']\nmain()\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "rank.py", *streamed, "train.steps=3", "parallel=ddp", "run.dir=run"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert read_result(Path(tmp_path, "run"))["status"] == "finished"
    assert sorted(hub.api_calls()) == sorted(alone) != []
