"""What a model does when nothing is said: balance its experts, train its router, and refuse absurd values."""

from copy import deepcopy

import pytest
import torch

from lmexp.config import compose
from lmexp.config.keys import flatten
from lmexp.config.schema import check_group
from lmexp.contracts import IGNORED
from lmexp.errors import UserError
from lmexp.models import materialise, open_weights, starting_weights
from lmexp.run import Run
from lmexp.run.start import find_start
from tests.experiments import SGD, assert_close
from tests.harness import read_metrics
from tests.models.helpers import load_hf, meta_decoder, token_ids, transformers_model, uneven_targets, with_reported

MIXTURE = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.3}
FAMILIES = {
    "mixtral": MIXTURE | {"num_local_experts": 4},  # which packs documents
    "granitemoe": MIXTURE | {"num_local_experts": 4},  # which gives each a row
}
DEEPSEEK = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "first_k_dense_replace": 1}


def hub_run(folder, small, *overrides):
    data = [each for each in small if not each.startswith("model.")]
    return ["model=hf", f"model.name={folder}", "tokenizer=bytes", *data, *overrides]


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_wrapped_mixture_adds_transformers_balancing_loss_of_each_row_and_layer(tmp_path, kind):
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    theirs, ours = transformers_model(kind, tmp_path, **FAMILIES[kind]), load_hf(tmp_path, wrapped=True)
    ids = token_ids()
    targets, positions = uneven_targets(ids), torch.cat([torch.arange(5), torch.arange(11)]).repeat(2, 1)
    expected = balance = 0
    for row, labels in zip(ids, targets, strict=True):
        outputs = [theirs(each[None], output_router_logits=True) for each in row.split([5, 11])]
        logits, counted = torch.cat([each.logits[0] for each in outputs]), labels != IGNORED
        layers = [torch.cat(each)[counted] for each in zip(*(each.router_logits for each in outputs), strict=True)]
        balance += 0.3 * counted.sum() * sum(load_balancing_loss_func((each,), 4, 2) for each in layers) / len(layers)
        expected += torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    (expected + balance).backward()
    loss, reported = with_reported(ours, ids, positions, targets, 1.0)
    loss.backward()
    torch.testing.assert_close((loss, reported), (expected, balance))
    for name, weight in theirs.named_parameters():
        torch.testing.assert_close(ours.transformer.get_parameter(name).grad, weight.grad, rtol=1e-3, atol=1e-4)


@pytest.mark.full
def test_a_wrapped_mixture_trains_as_the_built_in_one_under_any_layout(lmexp, small):
    transformers_model("mixtral", lmexp.folder / "hub", **FAMILIES["mixtral"])
    command = hub_run("hub", small, *SGD, "train.steps=3")
    lmexp(*command, "run.dir=built_in")
    assert "warning" not in lmexp(*command, "model.wrapped=true", "run.dir=one").stderr
    sharded = ["parallel=fsdp", "train.micro_batch_size=1", "train.activation_checkpointing=true"]
    lmexp(*command, "model.wrapped=true", *sharded, "run.dir=fsdp")
    lmexp(*command, "model.wrapped=true", "parallel=deepspeed", "parallel.zero_stage=3", "run.dir=zero")
    for name in ("fsdp", "zero"):
        assert_close(lmexp.folder / name, lmexp.folder / "one", 1e-5)
    for key in ("train/balance", "train/loss", "train/grad_norm"):
        ours, theirs = (read_metrics(lmexp.folder / name, key) for name in ("fsdp", "built_in"))
        assert len(ours) == 3 and ours == pytest.approx(theirs, rel=1e-4)


def test_a_family_without_a_balancing_loss_needs_a_choice(tmp_path, small):
    transformers_model("deepseek_v3", tmp_path, moe_intermediate_size=8, **DEEPSEEK)
    with pytest.raises(UserError, match=r"model\.balance=none\. To add one, set model\.balance_weight"):
        Run(compose(hub_run(tmp_path, small))).check()
    for choice, balance in (("model.balance=none", "none"), ("model.balance_weight=0.01", "row")):
        (run := Run(compose(hub_run(tmp_path, small, choice)))).check()
        assert (run.config["model"]["balance"], run.model.reports_values) == (balance, balance == "row")


@pytest.mark.parametrize("top_k", [1, 2])
def test_the_router_learns_from_the_objective(small, top_k):
    run = Run(compose([*small, "model/mlp=moe", f"model.mlp.top_k={top_k}", "model.mlp.balance=none"]))
    assert run.config["model"]["mlp"]["renormalize"] is (top_k > 1)
    model = materialise(run.model, starting_weights(run.model, 0))
    model(token_ids(), None, token_ids().roll(1)).backward()
    assert model.blocks["0"].mlp.router.weight.grad.abs().max() > 1e-5


def test_a_mixtral_with_one_expert_a_token_keeps_its_own_weighting(tmp_path):
    theirs = transformers_model("mixtral", tmp_path, num_local_experts=4, num_experts_per_tok=1)
    torch.testing.assert_close(load_hf(tmp_path)(token_ids()), theirs(token_ids()).logits, rtol=1e-4, atol=1e-4)


def test_a_checkpoint_under_a_preset_brings_its_norm_eps(tmp_path, small):
    theirs = transformers_model("llama", tmp_path, rms_norm_eps=0.05)
    command = [*small, "model.layers=2", "model.vocab_size=260", f"init_from={tmp_path}"]
    run = Run(compose(command))
    assert run.config["model"]["norm_eps"] == 0.05
    ours = materialise(run.model, find_start(run, None).initial_weight)
    torch.testing.assert_close(ours(token_ids()), theirs(token_ids()).logits, rtol=1e-4, atol=1e-4)
    assert Run(compose([*command, "model.norm_eps=1e-5"])).model.config.norm_eps == 1e-5


@pytest.mark.parametrize(
    ("options", "message"), [({"heads": 2}, "set model.heads=4"), ({"rotary_base": 5e5}, r"near 1e\+04")]
)
def test_deepspeeds_layers_are_held_to_their_rotary_frequencies(tmp_path, options, message):
    frequencies = (10000 ** -(torch.arange(0, 8, 2) / 8)).bfloat16()
    torch.save({"attention.rotary_emb.inv_freq": frequencies}, tmp_path / "layer_01-model_states.pt")
    with pytest.raises(UserError, match=message):
        open_weights(tmp_path, meta_decoder(**options))
    with pytest.raises(UserError, match="Missing from"):
        open_weights(tmp_path, meta_decoder())


CHOICES = [
    "model/mlp=moe model.sliding_window=4 schedule=wsd sync=[diloco,sparta] optimizer=muon",
    "schedule=cosine optimizer=adamw",
    *(f"optimizer={name}" for name in ("nadamw", "sgd", "adamw_8bit")),
    "model=hf model.name=absent",
]


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("value", [1e20, 1e200, float("nan"), float("inf")])
def test_an_absurd_number_is_refused_by_its_key(choice, value):
    config = compose(choice.split())
    groups = {each.partition("=")[0].partition(".")[0].partition("/")[0] for each in choice.split()}
    for key, old in flatten({group: config[group] for group in groups}).items():
        if key.startswith(("model.default_tokenizer", "model.revision")) or isinstance(old, str | bool | list):
            continue
        node = changed = deepcopy(config)
        *path, leaf = key.split(".")
        for name in path:
            node = node[name]
        node[leaf] = value
        with pytest.raises(UserError, match=key):
            check_group(path[0], changed[path[0]])
