import json
from pathlib import Path

import pytest

from lmexp.config import compose
from lmexp.data import Bytes
from lmexp.errors import UserError
from lmexp.evals import Gsm8k
from lmexp.run import Run
from tests.harness import ROOT, on_ranks, read_metrics
from tests.models.helpers import meta_decoder
from tests.tuning.support import pairs, saved_model, stock, write_lines

PROBLEMS = [{"question": f"{a} and 1,000?", "answer": f"Add.\n#### 1,00{a}"} for a in range(5)]
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "Say {{prompt}}:",
        "doc_to_choice": "{{[chosen, rejected]}}",
        "doc_to_target": 0,
        "num_fewshot": 1,
    },
    "last_word": {
        "output_type": "loglikelihood",
        "doc_to_text": "{{prompt}}",
        "doc_to_target": "{{greedy}}",
        "target_delimiter": "",
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{(prompt + chosen) * 9}}",
    },
    "written": {
        "output_type": "generate_until",
        "doc_to_text": "{{prompt}}",
        "doc_to_target": "{{greedy}}",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 3, "do_sample": False},
    },
}

OWN_EVAL = """
class Echo:
    def __call__(self, score, generate):
        prompts = ["a", "the quick brown", [{"role": "user", "content": "Hi"}], "a", [7, 8]]
        return {f"echo/{index}": text for index, text in enumerate(generate(prompts, max_tokens=9, top_p=0.9))}
"""


def greedy_texts(folder, prompts, tokens):
    from transformers import AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(folder, padding_side="left"), stock(folder)
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(prompts, padding=True, return_tensors="pt", return_token_type_ids=False)
    ends = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<|im_end|>")]
    ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, pad_token_id=ends[0], eos_token_id=ends)
    return tokenizer.batch_decode(ids[:, inputs["input_ids"].size(1) :], skip_special_tokens=True)


def test_generate_reads_a_file_of_prompts_and_gives_transformers_text(lmexp, base):
    prompts = [each["prompt"] for each in pairs(5)]
    (lmexp.folder / "prompts.jsonl").write_bytes(
        b"\xef\xbb\xbf" + b"".join(b'{"Prompt": "%s"}\r\n\r\n' % each.encode() for each in prompts)
    )
    results = lmexp("generate", base, "--prompts", "prompts.jsonl", "--temperature=0", "--max-tokens=8", "--json").json[
        "results"
    ]
    assert results == [
        {"prompt": each, "text": text} for each, text in zip(prompts, greedy_texts(base, prompts, 8), strict=True)
    ]
    repeated = [f"--prompt={each}" for each in prompts]
    assert lmexp("generate", base, *repeated, "--temperature=0", "--max-tokens=8", "--json").json["results"] == results
    (lmexp.folder / "lines.txt").write_text("Hello\n")
    assert 'such as {"prompt"' in lmexp("generate", base, "--prompts", "lines.txt", status=2).stderr
    write_lines(lmexp.folder / "bad.jsonl", [{"prompt": "a"}, {"prompt": 3}])
    assert "bad.jsonl:2: prompt must be text" in lmexp("generate", base, "--prompts", "bad.jsonl", status=2).stderr


@pytest.mark.full
def test_an_eval_of_ones_own_gets_the_same_replies_under_every_layout(lmexp, base):
    (lmexp.folder / "mine.py").write_text(OWN_EVAL)
    own = ["eval", base, "--config-dir", ".", "eval=none", "+eval.echo._target_=mine.Echo", "hw=cpu", "--json"]
    expected = lmexp(*own).json
    assert len(set(expected.values())) == 5
    for layout in (
        "parallel=fsdp hw.devices=3",
        "parallel=pipeline parallel.tp=2",
        "parallel=deepspeed parallel.zero_stage=3",
    ):
        assert lmexp(*own, *layout.split()).json == expected


def test_gsm8k_asks_and_marks_as_the_harness_does(tmp_path):
    tokenizer, path = Bytes(), write_lines(tmp_path / "problems.jsonl", PROBLEMS)
    replies = ["So\n#### 1,000.\n#### 7", " 3, then $1001.", "#### 1002 or 5", "No idea."]

    def generate(prompts, **options):
        assert (options["temperature"], options["max_tokens"]) == (0, 256)
        solved = "".join(f"Question: {a} and 1,000?\nAnswer: Add.\n#### 100{a}\n\n" for a in (0, 2))
        assert tokenizer.decode(prompts[1]) == solved + "Question: 1 and 1,000?\nAnswer:"
        return replies

    metrics = Gsm8k(tokenizer, None, str(path), shots=2, limit=4)(None, generate)
    assert (metrics["gsm8k/exact_match"], metrics["gsm8k/exact_match_flexible"]) == (0.5, 0.25)
    assert metrics["gsm8k/exact_match_flexible_stderr"] == pytest.approx(0.25)


@pytest.mark.full
def test_gsm8k_has_the_stops_and_the_scores_of_the_harnesss_task(tmp_path):
    import lm_eval
    import yaml
    from lm_eval.api.metrics import exact_match_hf_evaluate
    from lm_eval.filters.extraction import RegexFilter

    task = yaml.safe_load((Path(lm_eval.__file__).parent / "tasks" / "gsm8k" / "gsm8k.yaml").read_text())
    options = {key: task["metric_list"][0][key] for key in ("regexes_to_ignore", "ignore_case")}
    gsm8k = Gsm8k(Bytes(), None, str(write_lines(tmp_path / "problems.jsonl", PROBLEMS)), shots=0, limit=1)
    for reply in (
        "#### 1,000.",
        "$1000.",
        "3/1000",
        "\\boxed{1000} in 2",
        "#### 1000.0",
        "#### 1000\n#### 2",
        "1000 ٣",
    ):

        def generate(prompts, stop, reply=reply, **others):
            assert list(stop) == task["generation_kwargs"]["until"]
            return [reply]

        ours = gsm8k(None, generate)
        for name, filters in zip(("exact_match", "exact_match_flexible"), task["filter_list"], strict=True):
            pattern = {key: value for key, value in filters["filter"][0].items() if key != "function"}
            [found] = RegexFilter(**pattern).apply([[reply]], [{}])
            theirs = exact_match_hf_evaluate(found, [PROBLEMS[0]["answer"]], **options)["exact_match"]
            assert ours[f"gsm8k/{name}"] == theirs, (name, reply)


def test_gsm8k_reads_the_real_chats_and_names_a_bad_line(tmp_path, real_data):
    assert len(Gsm8k(Bytes(), None, str(real_data / "chat" / "gsm8k_chat_validation.jsonl")).prompts) == 50
    path = write_lines(tmp_path / "problems.jsonl", [*PROBLEMS, {"question": "a", "answer": "7"}])
    with pytest.raises(UserError, match=r"problems.jsonl:6: .* ends in `#### `"):
        Gsm8k(Bytes(), None, str(path))
    with pytest.raises(UserError, match=r"lower eval\.gsm8k\.shots"):
        Gsm8k(Bytes(), 300, str(path), shots=2, limit=1)


def write_tasks(folder, records):
    data = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(write_lines(folder / "docs.jsonl", records))}},
    }
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, "test_split": "test"} | data | task))


@pytest.mark.full
def test_scores_in_training_equal_those_of_the_harness_on_the_export(lmexp, hub, text, monkeypatch):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    monkeypatch.setenv("HF_DATASETS_CACHE", str(lmexp.folder / "cache"))
    saved_model(base := lmexp.folder / "base", max_position_embeddings=96)
    experiment = [*hub, f"model.name={base}", *text, "optimizer=adamw", "optimizer.lr=0.02", "train.steps=12"]
    lmexp(*experiment, "run.dir=plain")
    lmexp("export", "plain", "out")
    records = pairs(7)
    greedy = greedy_texts(lmexp.folder / "out", [each["prompt"] for each in records], 3)
    (tasks := lmexp.folder / "tasks").mkdir()
    write_tasks(tasks, [each | {"greedy": greedy[index] * (index > 1) or "zzz"} for index, each in enumerate(records)])

    names = f"eval.lm_eval.tasks=[{','.join(TASKS)}]"
    gsm8k = [
        f"eval.gsm8k.path={write_lines(lmexp.folder / 'sums.jsonl', PROBLEMS)}",
        "eval.gsm8k.shots=1",
        "eval.gsm8k.max_tokens=4",
    ]
    evals = ["eval=[lm_eval,gsm8k]", names, "eval.lm_eval.include_path=tasks", *gsm8k]
    lmexp("fork", "plain", "train.steps=13", "optimizer.lr=0", *evals, "parallel=pipeline", "run.dir=run")
    ours = read_metrics(lmexp.folder / "run")[-1]

    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    model = HFLM(str(lmexp.folder / "out"), device="cpu", dtype="float32")
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")  # only now, since lmexp must manage without
    results = simple_evaluate(model, tasks=list(TASKS), task_manager=manager, bootstrap_iters=1000)["results"]
    theirs = {
        f"{task}/{key.removesuffix(',none')}": value
        for task in TASKS
        for key, value in results[task].items()
        if "," in key and value != "N/A"
    }
    assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4)
    assert 0 < ours["last_word/acc"] < 1 and 0 < ours["written/exact_match"] < 1 and "gsm8k/exact_match" in ours


@pytest.mark.full
def test_a_task_that_cannot_run_is_refused_before_launch(tmp_path, small):
    write_tasks(tmp_path, pairs(3))
    for task, message in (("choise", "no task 'choise'. Did you mean choice"), ("last_word", "greedy")):
        with pytest.raises(UserError, match=message):
            Run(
                compose(
                    [*small, "eval=lm_eval", f"eval.lm_eval.tasks=[{task}]", f"eval.lm_eval.include_path={tmp_path}"]
                )
            ).check()


@pytest.mark.full
def test_an_eval_loads_no_data_again_and_asks_the_same(tmp_path, small, monkeypatch):
    write_tasks(tmp_path, pairs(5))
    tasks = ["eval.lm_eval.tasks=[choice]", f"eval.lm_eval.include_path={tmp_path}", "eval.lm_eval.shots=2"]
    evaluate, asked = Run(compose([*small, "eval=lm_eval", *tasks, "eval.lm_eval.window=256"])).evals["lm_eval"], []
    monkeypatch.delattr("datasets.load_dataset")
    for _ in range(2):
        evaluate(lambda rows: asked.append([row.input_ids.tolist() for row in rows]) or [1.0] * len(rows), None)
    assert asked[0] == asked[1] != []


def cache_lengths_under_fsdp():
    from torch.distributed.fsdp import fully_shard

    model = meta_decoder()
    for module in (*model.block_modules(), model):
        fully_shard(module)
    return model.kv_cache_length


def test_sharding_keeps_the_kv_cache():
    assert on_ranks(1, cache_lengths_under_fsdp) == [float("inf")]


@pytest.mark.full
def test_a_rank_without_a_prompt_keeps_step_with_a_model_that_has_no_cache(lmexp, small):
    own = ["--config-dir", ROOT / "tests" / "seams", "model.attention._target_=ideas.RunningMean"]
    lmexp(
        *own, *small, "monitor=samples", "monitor.samples.max_tokens=3", "parallel=fsdp", "train.steps=1", "run.dir=run"
    )
    assert read_metrics(lmexp.folder / "run", "samples/0")
