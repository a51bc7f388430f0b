"""Each method gives one process's curve under every layout, and through a resume."""

import pytest
import torch

from lmexp import load
from tests.experiments import assert_identical
from tests.harness import read_metrics
from tests.models.helpers import token_ids
from tests.tuning.support import assert_same_curve, labelled, pairs, saved_model, stock, write_lines

pytestmark = pytest.mark.full

LAYOUTS = {
    "accumulation": "train.micro_batch_size=1 train.activation_checkpointing=true",
    "ddp": "parallel=ddp",
    "fsdp": "parallel=fsdp train.micro_batch_size=2",
    "tp": "parallel=tp",
    "pipeline": "parallel=pipeline",
    "zero3": "parallel=deepspeed parallel.zero_stage=3 train.micro_batch_size=2",
    "deepspeed_pipeline": "parallel=deepspeed_pipeline",
    "fsdp_tp": "parallel=fsdp parallel.tp=2 train.activation_checkpointing=selective",
    "cp": "parallel=cp",
    "sequence_parallel": "parallel=tp parallel.sequence_parallel=true",
}
CASES = [  # the test of a resume ends under tp, with every method but lora_kl
    *((method, layout) for method in ("qlora_dpo", "distill", "grpo") for layout in LAYOUTS if layout != "tp"),
    *(("kto", layout) for layout in ("ddp", "fsdp", "pipeline")),
    *(("dpo", layout) for layout in ("fsdp", "zero3")),
    *(("clipped", layout) for layout in ("ddp", "fsdp", "pipeline", "cp", "zero3")),
    *((method, layout) for method in ("lora_kl", "on_policy", "reward_model") for layout in ("ddp", "fsdp")),
    ("lora_kl", "tp"),
    ("reward_model", "tp"),  # whose new head is then drawn in parts
]


@pytest.fixture(scope="session")
def experiments(tmp_path_factory, hub, text):
    folder = tmp_path_factory.mktemp("methods")
    saved_model(folder / "teacher", hidden_size=48, num_hidden_layers=3, vocab_size=264, tie_word_embeddings=True)
    data = f"data.path={write_lines(folder / 'pairs.jsonl', pairs(60))}"
    dpo = ["objective=dpo", "data=preference", data, "data.seq_len=96", "data.val_fraction=0.1", "train.batch_size=8"]
    reward = ["objective.reward._target_=lmexp.objectives.Pattern", "objective.reward.regex='[a-z]'"]
    grpo = ["objective=grpo", "data=prompts", data, "objective.group_size=3", "objective.max_new_tokens=6", *reward]
    watched = ["monitor=activations", "monitor.activations.every=2"]  # which see each copy of a shared prompt
    methods = {
        "dpo": dpo,
        "kto": [*dpo, "objective=kto", f"data.path={write_lines(folder / 'labelled.jsonl', labelled(90))}"],
        "reward_model": ["objective=reward_model", *dpo[1:], "adapter=lora"],
        "qlora_dpo": [*dpo, "adapter=lora", "adapter.rank=4", "adapter.base=nf4", "train.ema_decay=0.5", *watched],
        "distill": ["objective=distill", f"objective.teacher={folder / 'teacher'}", "objective.temperature=2", *text],
        "grpo": [*grpo, "data.seq_len=20", "train.batch_size=4", "monitor=samples", "monitor.samples.max_tokens=5"],
    }
    ramp = "train.batch_ramp=[{until:1,batch_size:2}]"
    methods = {name: [*overrides, ramp] for name, overrides in methods.items()}
    prompts = ["data=prompts", data, "objective.max_new_tokens=6", "data.seq_len=20", "train.batch_size=4"]
    clipped = ["objective=grpo", *prompts, "objective.group_size=3", "objective.updates=3", "objective.kl_weight=1"]
    clipped += [each.replace(".reward.", ".rewards.letter.") for each in reward] + ["objective.temperature=0.8"]
    methods["clipped"], methods["lora_kl"] = clipped, [*clipped, "adapter=lora", "adapter.base=int8"]
    methods["on_policy"] = [*methods["distill"][:2], "objective.on_policy=true", *prompts]
    return {name: [*hub, *overrides, "train.steps=4"] for name, overrides in methods.items()}


@pytest.fixture(scope="session")
def references(tmp_path_factory):
    return tmp_path_factory.mktemp("references")


@pytest.fixture
def reference(lmexp, experiments, references, method):
    if not (references / method).exists():
        lmexp(*experiments[method], f"run.dir={references / method}")
    return references / method


@pytest.mark.parametrize(("method", "layout"), CASES)
def test_a_layout_gives_the_curve_of_one_process(lmexp, experiments, reference, method, layout):
    lmexp(*experiments[method], *LAYOUTS[layout].split(), "run.dir=run")
    assert_same_curve(lmexp.folder / "run", reference)
    assert min(read_metrics(reference, "train/grad_norm")[1:]) > 0.01


@pytest.mark.parametrize("method", ["qlora_dpo", "distill", "grpo", "clipped", "on_policy", "reward_model", "kto"])
def test_a_resume_is_exact_and_may_change_the_layout(lmexp, experiments, reference, method):
    lmexp(*experiments[method], "train.stop_at=2", "run.dir=same")
    lmexp("resume", "same")
    assert_identical(lmexp.folder / "same", reference)
    lmexp(*experiments[method], "train.stop_at=2", "parallel=fsdp", "run.dir=other")
    lmexp("resume", "other", "parallel=tp")
    assert_same_curve(lmexp.folder / "other", reference)


@pytest.mark.parametrize("method", ["qlora_dpo", "distill", "grpo", "clipped"])
def test_verify_covers_it(lmexp, experiments, method):
    report = lmexp("verify", *experiments[method], "--only=pipeline", "--only=resume", "--json").json
    assert [case["status"] for case in report["cases"].values()] == ["ok", "ok"]


@pytest.mark.parametrize("layout", ["parallel=ep", "parallel=fsdp parallel.ep=2 hw.devices=4"])
def test_a_mixture_is_tuned_through_an_adapter_on_packed_experts(lmexp, experiments, layout):
    saved_model(lmexp.folder / "mixture", "mixtral", num_local_experts=4)
    experiment = [*experiments["grpo"], "model.name=mixture", "model.balance=previous_step", "train.batch_ramp=[]"]
    experiment += ["adapter=lora", "adapter.base=int8"]
    lmexp(*experiment, "run.dir=single")
    lmexp(*experiment, *layout.split(), "train.stop_at=2", "run.dir=run")
    lmexp("resume", "run")
    assert_same_curve(lmexp.folder / "run", lmexp.folder / "single")
    lmexp("export", "run", "merged")
    ours, ids = load(lmexp.folder / "run")[0], token_ids()
    torch.testing.assert_close(stock(lmexp.folder / "merged")(ids).logits, ours(ids), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(stock(lmexp.folder / "mixture")(ids).logits, ours(ids), atol=1e-2)
