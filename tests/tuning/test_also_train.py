"""Parameters that train whole beside LoRA, and layers with a rank of their own, held to peft."""

import json
import re
import shlex
from contextlib import redirect_stdout
from io import StringIO

import pytest
import torch
from torch.nn import functional

import lmexp as api
from lmexp.commands import data
from lmexp.config import compose
from lmexp.errors import UserError
from lmexp.run import Run
from lmexp.run.start import find_start
from tests.experiments import WORDS, assert_close, assert_identical
from tests.harness import read_checkpoint, read_metrics
from tests.tuning.adapters import IDS, LORA, edit_config, export, logits_of, saved_family
from tests.tuning.support import assert_same_logits, made_by_peft, pairs, saved_model, stock, with_peft, write_lines

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning:peft"), pytest.mark.full]

EMBEDDINGS = ["embed_tokens", "lm_head"]
ALSO = "adapter.also_train=[embed_tokens,lm_head,input_layernorm,layers.0.mlp.down_proj]"
PER_LAYER = "adapter.per_layer=[{match:layers.1.*.q_proj,rank:2},{match:[q_proj,o_proj],alpha:20}]"
PATTERNS = {
    "rank_pattern": {"q_proj": 2, r"layers\.1\..*o_proj": 6},
    "alpha_pattern": {"^model.*0.self_attn.q_proj": 9},
}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    saved_model(folder := tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)
    return folder


@pytest.fixture
def chats(tmp_path):
    """Under a template that adds tokens."""
    path = write_lines(tmp_path / "chats.jsonl", [{"prompt": a, "completion": b} for a in WORDS for b in WORDS[:3]])
    return ["data=chat", f"data.path={path}", "data.template=instructlab", "train.batch_size=4"]


def trained_by_peft(base, folder, model=None, **options):
    theirs = made_by_peft(base, folder, model, **{"target_modules": ["q_proj", "o_proj", "down_proj"]} | options)
    for weight in theirs.parameters():
        weight.data += 0.1 * torch.randn(weight.shape) * weight.requires_grad
    theirs.save_pretrained(folder)
    return theirs


def resized(base, rows):
    model = stock(base)
    model.resize_token_embeddings(rows, mean_resizing=False)
    return model


@pytest.mark.parametrize(("is_tied", "wrapped"), [(False, True), (True, False)])
def test_pefts_adapter_takes_pefts_step_and_goes_back(tmp_path, base, tied, hub, text, train, is_tied, wrapped):
    base, modules = tied if is_tied else base, [*EMBEDDINGS, "input_layernorm", "layers.0.mlp"]
    folder = tmp_path / "theirs"
    theirs = trained_by_peft(base, folder, modules_to_save=modules, ensure_weight_tying=is_tied, **PATTERNS)
    assert_same_logits(logits_of(folder, f"model.wrapped={wrapped}"), theirs(IDS).logits)

    options = [f"model.name={base}", f"model.wrapped={wrapped}", "data.isolate_documents=false", "train.steps=1"]
    run = train("run", *options, f"init_from={folder}", "adapter=lora")
    rows = rows_of([*hub, *text, *options])
    before = {name: weight.detach().clone() for name, weight in theirs.named_parameters()}
    functional.cross_entropy(theirs(rows[0]).logits.mT, rows[1]).backward()
    torch.optim.SGD(theirs.parameters(), 0.05).step()
    export(run, tmp_path / "ours", "--adapter")
    ours = dict(with_peft(base, tmp_path / "ours").named_parameters())
    trained = {name: weight for name, weight in theirs.named_parameters() if weight.requires_grad}
    assert len(trained) == len(read_checkpoint(run))
    for name, weight in trained.items():
        # The export names each layer of `layers.0.mlp`, which peft wrapped as one.
        own = ours[re.sub(r"mlp\.(modules_to_save\.default)\.(\w+)", r"mlp.\2.\1", name)]
        assert (own - weight).abs().max() < 1e-5 and own.dist(weight) < 1e-3 * weight.dist(before[name]), name


def rows_of(overrides):
    with redirect_stdout(printed := StringIO()):
        data.main([*overrides, "--json"])
    rows = json.loads(printed.getvalue())["rows"]
    return [torch.tensor([row[key] for row in rows]) for key in ("input_ids", "targets")]


@pytest.mark.parametrize(
    ("kind", "also", "match"),
    [
        ("gpt2", "[lm_head,blocks.0.mlp.up,head.norm]", "mlp.*"),
        ("gemma3_text", "[embed_tokens,post_attention_layernorm]", "q_proj"),
        ("qwen3_5", "[embed_tokens,lm_head,input_layernorm]", "down_proj"),
    ],
)
def test_both_exports_of_another_family_give_the_runs_logits(tmp_path, train, kind, also, match):
    from peft import PeftModel

    base = tmp_path / "base"
    options = {"head_dim": 8} if kind == "gemma3_text" else {}
    original = saved_family(base, kind) if kind == "qwen3_5" else saved_model(base, kind, **options)
    run = train("run", f"model.name={base}", *LORA, f"adapter.also_train={also}", f"adapter.match={match}")
    export(run, adapter := tmp_path / "adapter", "--adapter")
    export(run, merged := tmp_path / "merged")
    ours, kind_of = logits_of(run), type(original)
    in_own_class = PeftModel.from_pretrained(kind_of.from_pretrained(base), adapter)
    for theirs in (kind_of.from_pretrained(merged), with_peft(base, adapter), in_own_class):
        assert_same_logits(ours, theirs(IDS).logits)
    if kind == "gemma3_text":  # where a Llama's name means another norm
        saved = json.loads((adapter / "adapter_config.json").read_text())["modules_to_save"]
        assert "model.layers.0.post_attention_layernorm" in saved


@pytest.mark.parametrize("start", ["hub", "run"])
def test_a_base_learns_a_templates_tokens(tmp_path, tied, hub, chats, train, capsys, start):
    from peft import PeftModel

    base, source = tied, []
    if start == "run":
        source = [f"init_from={train('base', f'model.name={tied}')}"]
        export(tmp_path / "base", base := tmp_path / "exported")
    experiment = [*hub, f"model.name={tied}", *source, *chats, *LORA, "train.steps=2", "eval=none"]
    with pytest.raises(UserError, match="could not learn the added tokens") as refusal:
        find_start(Run(compose(experiment)), None)
    fix = re.search("'(adapter.also_train=.*)'", str(refusal.value))[1]
    api.train(*experiment, fix, f"run.dir={(run := tmp_path / 'run')}")
    ids = IDS.clone()
    ids[:, 3] = (rows := len(read_checkpoint(run)["embedding.tokens.weight"])) - 1
    assert rows > stock(base).config.vocab_size
    ours = api.load(run)[0](ids)

    export(run, adapter := tmp_path / "adapter", "--adapter")
    assert f"resize_token_embeddings({rows})" in "".join(capsys.readouterr())
    export(run, merged := tmp_path / "merged")
    assert_same_logits(ours, PeftModel.from_pretrained(resized(base, rows), adapter)(ids).logits)
    assert_same_logits(ours, stock(merged)(ids).logits)
    still = [*hub[2:], *chats, "optimizer.lr=0", "train.steps=1", "eval=none"]
    for index, (earlier, option) in enumerate([(run, "lora"), (run, "none"), (adapter, "lora")]):
        api.train(*still, f"init_from={earlier}", f"adapter={option}", f"run.dir={tmp_path / str(index)}")
        assert_same_logits(api.load(tmp_path / str(index))[0](ids), ours)


def test_a_vocabulary_that_peft_grew_a_little_is_read(tmp_path, base, tied):
    from peft import PeftModel

    for each, options in ((base, {}), (tied, {"ensure_weight_tying": True})):
        theirs = trained_by_peft(each, tmp_path, resized(each, 320), modules_to_save=[*EMBEDDINGS], **options)
        for each_model in (theirs, PeftModel.from_pretrained(resized(each, 320), tmp_path)):
            assert_same_logits(logits_of(tmp_path), each_model(IDS).logits)
    for rows in (257, 512):
        trained_by_peft(base, tmp_path, resized(base, rows), modules_to_save=EMBEDDINGS)
        with pytest.raises(UserError, match=r"has cut its base's vocabulary, or added more.*Merge it"):
            api.load(tmp_path)


def test_a_whole_matrix_is_not_rounded_with_the_base(tmp_path, base, train):
    still = train("still", *LORA, ALSO, "adapter.base=nf4", "optimizer.lr=0")
    assert read_checkpoint(still)["blocks.0.mlp.down.weight"].equal(stock(base).model.layers[0].mlp.down_proj.weight)
    run = train("run", *LORA, ALSO, PER_LAYER, "adapter.base=nf4")
    export(run, tmp_path / "merged")
    export(run, tmp_path / "adapter", "--adapter")
    assert_same_logits(stock(tmp_path / "merged")(IDS).logits, logits_of(run))
    assert_same_logits(logits_of(tmp_path / "adapter"), logits_of(run))


def test_the_next_run_may_train_more_whole_but_not_less(train):
    first = train("first", *LORA, PER_LAYER, "adapter.also_train=lm_head")
    still = [f"init_from={first}", "adapter=lora", "optimizer.lr=0"]
    more = train("more", *still, "adapter.also_train=[lm_head,embed_tokens]")
    assert_same_logits(logits_of(more), logits_of(first))
    for change in ("adapter.also_train=null", "adapter.per_layer=[{match:layers.1.*.q_proj,rank:2}]"):
        with pytest.raises(UserError, match="is not this run's") as refusal:
            train("less", *still, change)
    train("less", *still, *shlex.split(re.search(r"set (.*)\. To start", str(refusal.value))[1]))


def test_a_router_that_trains_keeps_its_bias(tmp_path, small):
    experts = [*small, "model/mlp=moe", "model.mlp.balance=bias", *LORA, "adapter.also_train=router.weight"]
    api.train(*experts, "train.steps=2", "eval=none", f"run.dir={tmp_path / 'run'}")
    bias = read_checkpoint(tmp_path / "run")["blocks.0.mlp.router.bias"]
    assert bias.any() and api.load(tmp_path / "run")[0].get_parameter("blocks.0.mlp.router.bias").equal(bias)


@pytest.mark.parametrize(
    ("options", "fields", "message"),
    [
        ({"modules_to_save": EMBEDDINGS}, {}, "peft unties them.*tie_word_embeddings=False"),
        ({"modules_to_save": ["lm_head"]}, {}, "peft unties them"),
        ({"modules_to_save": ["embed_tokens"]}, {}, "peft unties them"),
        ({"modules_to_save": EMBEDDINGS}, {"ensure_weight_tying": True}, "was trained untied"),
        ({"modules_to_save": ["norm"]}, {"modules_to_save": None}, "adapts model.norm"),
        ({}, {"modules_to_save": ["norm"]}, "has no model.norm.weight"),
        ({}, {"modules_to_save": "norm"}, "as a list of names"),
        ({}, {"rank_pattern": {"q_proj": 2}}, r"has no .*q_proj.lora_A.weight of shape \[2, 32\]"),
        ({}, {"alpha_pattern": {"q_proj(": 2}}, "regular expressions"),
        ({}, {"alpha_pattern": {"q_proj": "2"}}, "positive numbers"),
    ],
)
def test_what_peft_would_load_as_another_model_is_refused(tmp_path, tied, options, fields, message):
    trained_by_peft(tied, tmp_path, **options)
    edit_config(tmp_path, **fields)
    with pytest.raises(UserError, match=message):
        api.load(tmp_path)


@pytest.mark.parametrize(
    ("kind", "also", "message"),
    [("gpt2", "mlp.up.bias", "only whole modules"), ("gpt2", "attention.q", "no module of its own")],
)
def test_what_peft_cannot_hold_is_exported_only_merged(tmp_path, train, kind, also, message):
    saved_model(base := tmp_path / "base", kind)
    run = train("run", f"model.name={base}", *LORA, "adapter.match=mlp.*", f"adapter.also_train={also}")
    with pytest.raises(UserError, match=f"{message}.*export without --adapter"):
        export(run, tmp_path / "adapter", "--adapter")
    export(run, tmp_path / "merged")
    assert_same_logits(stock(tmp_path / "merged")(IDS).logits, logits_of(run))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("adapter.also_train=[lm_head,embed_token]", "'embed_token', which fits no parameter.*are embed_tokens"),
        ("adapter.also_train=blocks.*", "leaves none for LoRA"),
        ("adapter.per_layer=[{match:q_porj,rank:2}]", "adapter.per_layer has the pattern 'q_porj'"),
        ("adapter.per_layer=[{match:q_proj,r:2}]", "is not a setting"),
    ],
)
def test_a_mistake_is_refused_before_launch(hub, text, override, message):
    with pytest.raises(UserError, match=message):
        Run(compose([*hub, *text, *LORA, override]))


def test_layouts_a_resume_and_a_fork_give_one_processs_run(lmexp, tied, hub, chats):
    experiment = [*hub, f"model.name={tied}", *chats, *LORA, ALSO, PER_LAYER, "adapter.base=int8", "train.steps=3"]
    experiment += ["optimizer.momentum=0.9"]
    lmexp(*experiment, "run.dir=one")
    lmexp(*experiment, "train.stop_at=1", "run.dir=resumed")
    lmexp("fork", "resumed", "run.dir=forked")
    lmexp("resume", "resumed")
    assert_identical(lmexp.folder / "resumed", lmexp.folder / "one")
    assert_close(lmexp.folder / "forked", lmexp.folder / "one", 0)
    for layout in ("ddp", "fsdp", "tp"):
        lmexp(*experiment, f"parallel={layout}", f"run.dir={layout}")
        assert_close(lmexp.folder / layout, lmexp.folder / "one", 1e-5)


def test_dpos_reference_has_the_whole_parameters_as_they_started(lmexp, hub, train):
    first = train("first", *LORA, ALSO)
    export(first, merged := lmexp.folder / "merged")
    dpo = [*hub[2:], "objective=dpo", "data=preference", "data.seq_len=96", "train.batch_size=4", "train.steps=2"]
    files = [write_lines(lmexp.folder / f"{seed}.jsonl", pairs(seed=seed)) for seed in (0, 1)]
    api.train(*dpo, f"data.path={files[0]}", f"init_from={first}", "adapter=lora", f"run.dir={lmexp.folder / 'dpo'}")
    assert read_metrics(lmexp.folder / "dpo", "train/loss")[0] == pytest.approx(0.693147, abs=1e-5)
    lmexp("fork", "dpo", f"data.path={files[1]}", "train.steps=3", "run.dir=forked")  # which scores the new pairs
    lmexp(*dpo, f"data.path={files[1]}", "model=hf", f"model.name={merged}", "train.steps=1", "run.dir=whole")
    saved = [read_checkpoint(lmexp.folder / name, "objective/") for name in ("forked", "whole")]
    ours, theirs = (dict(zip(each["keys"].tolist(), each["reference"].tolist(), strict=True)) for each in saved)
    assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-5)
