"""The engines on real ranks, against plain torch. ZeRO runs first, as a pipeline leaves its groups behind."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from lmexp.optim import AdamW, Muon, NAdamW
from lmexp.parallel import Mesh
from lmexp.parallel.deepspeed import DeepSpeed, DeepSpeedPipeline
from lmexp.shards import local
from tests.harness import on_ranks
from tests.parallel.deepspeed.training import Experiment, assert_same, assert_same_state, train, train_plainly

pytestmark = pytest.mark.full

LAYOUTS = {
    "zero0": partial(DeepSpeed, 0),
    "zero1": partial(DeepSpeed, 1),
    "zero2": partial(DeepSpeed, 2),
    "zero3": partial(DeepSpeed, 3),
    "zero2_offload": partial(DeepSpeed, 2, offload=True),
    "zero3_offload": partial(DeepSpeed, 3, offload=True),
    "pipeline0": partial(DeepSpeedPipeline, 2, 0),
    "pipeline1": partial(DeepSpeedPipeline, [1, 2], 1),
    "pipeline1_offload": partial(DeepSpeedPipeline, 2, 1, offload=True),
}
RESIDENT = {name: layout for name, layout in LAYOUTS.items() if "offload" not in name}
TIED = {"tie_embeddings": True}
ADAMW = partial(AdamW, lr=1e-2, eps=1e-5)  # a small eps would magnify the rounding of gradients near zero
STEPS = range(1, 4)


def train_each(layouts, experiments, folder):
    return {
        (name, index): train(layout(), experiment, STEPS, folder / f"{name}_{index}")
        for name, layout in layouts.items()
        for index, experiment in enumerate(experiments)
    }


def check_against_plain_torch(layouts, experiments, folder, ranks=2, tolerance=1e-5):
    expected = [train_plainly(experiment, STEPS) for experiment in experiments]
    for results in on_ranks(ranks, train_each, layouts, experiments, folder):
        for (name, index), trained in results.items():
            assert_same(trained, expected[index], f"{name}, experiment {index}", tolerance)
    return expected


def test_every_layout_takes_plain_torchs_steps(tmp_path):
    frozen = ("embedding.tokens.weight", "blocks.1.mlp.up.weight")
    frozen += ("blocks.0.attention_norm.weight", "blocks.0.mlp_norm.weight")  # a stage then lacks a group
    experiments = [
        Experiment(shape=TIED),
        Experiment(shape=TIED | {"init_std": 0.2}, frozen=frozen, clip_norm=None, activation_checkpointing=True),
    ]
    clipped, unclipped = check_against_plain_torch(LAYOUTS, experiments, tmp_path)
    assert min(clipped.norms) > 0.5, "clipping was never active"
    assert max(unclipped.norms) > 1, "DeepSpeed's default limit of 1 would have gone unnoticed"


def test_zero_0_runs_muon(tmp_path):
    layouts = {"zero": DeepSpeed, "pipeline": DeepSpeedPipeline}
    check_against_plain_torch(layouts, [Experiment(partial(Muon), shape=TIED)], tmp_path, tolerance=1e-3)


@pytest.mark.parametrize("ranks", [1, 3])
def test_zero_on_an_odd_number_of_ranks(tmp_path, ranks):
    layouts = {name: layout for name, layout in LAYOUTS.items() if name.startswith("zero")}
    shape = {"positions": "learned", "context_length": 16, "norm": "layer", "activation": "gelu", "bias": True}
    experiment = Experiment(rows=12, shape=shape)
    if ranks == 3:
        layouts["three_stages"] = partial(DeepSpeedPipeline, 3)
    check_against_plain_torch(layouts, [experiment, Experiment(rows=12, shape=TIED)], tmp_path, ranks)


def test_pipeline_with_data_parallelism(tmp_path):
    layouts = {name: layout for name, layout in LAYOUTS.items() if name.startswith("pipeline")}
    check_against_plain_torch(layouts, [Experiment(), Experiment(shape=TIED)], tmp_path, ranks=4)


def test_zero_3_gathers_for_compiled_blocks(tmp_path):
    layouts = {"zero3": LAYOUTS["zero3"]}
    experiment = Experiment(compile=True, activation_checkpointing=True)
    check_against_plain_torch(layouts, [experiment], tmp_path)


def test_users_files_train_our_experiment(tmp_path, real_data):
    files = sorted((real_data / "deepspeed").glob("*.json"))
    layouts = {path.stem: partial(DeepSpeed, config=str(path)) for path in files}
    experiment = Experiment(ADAMW, micro_batch_size=None)
    check_against_plain_torch(layouts, [experiment], tmp_path, tolerance=1e-4)

    settled = {}
    for name, make in layouts.items():
        layout = make()
        dims = layout.arrange(experiment.spec(), 2)
        notes = " ".join(layout.notes)
        settled[name] = (dims.zero_stage, dims.offload, "the optimizer section" in notes, "the scheduler" in notes)
    assert settled == {
        "hf_accelerate_zero2": (2, True, True, True),
        "hf_accelerate_zero3": (3, True, True, True),
        "llamafactory_z2": (2, False, False, False),
    }


def test_tuning_keys_change_no_result(tmp_path):
    tunings = [
        {"stage": 1, "overlap_comm": True, "parameter_alignment": True, "allgather_bucket_size": 1000},
        {"stage": 1, "contiguous_gradients": False, "reduce_scatter": False},
        {"stage": 2, "round_robin_gradients": True, "reduce_bucket_size": 500, "allgather_partitions": False},
        {"stage": 2, "round_robin_gradients": True, "offload_optimizer": {"device": "cpu"}},
        {"stage": 2, "contiguous_gradients": False, "use_multi_rank_bucket_allreduce": False},
        {"stage": 3, "sub_group_size": 3000, "param_persistence_threshold": 1e5, "max_reuse_distance": 1e9},
        {"stage": 3, "zero_hpz_partition_size": 2, "overlap_comm": False, "reduce_scatter": False},
        {"stage": 3, "allgather_sequential": True, "offload_param": {"device": "cpu"}},
        {"stage": 3, "use_all_reduce_for_fetch_params": True, "module_granularity_threshold": 1e6},
    ]
    layouts = {
        str(index): partial(DeepSpeed, config={"zero_optimization": tuning}) for index, tuning in enumerate(tunings)
    }
    check_against_plain_torch(layouts, [Experiment(shape=TIED)], tmp_path)


def test_models_run_by_transformers_own_code(tmp_path):
    sizes = {"vocab_size": 37, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    gemma = Experiment(transformers_config=sizes | {"model_type": "gemma2", "final_logit_softcapping": 2.0})
    experiments = [
        gemma,
        replace(gemma, frozen=("transformer.model.embed_tokens.weight",), activation_checkpointing=True),
        Experiment(transformers_config=sizes | {"model_type": "mixtral", "num_local_experts": 3}),
    ]
    layouts = {name: LAYOUTS[name] for name in ("zero0", "zero2", "zero3")}
    check_against_plain_torch(layouts, experiments, tmp_path)


def shares_of_the_model_held(layout):
    """While the weights are read, and in the state that is saved."""
    experiment = Experiment(ADAMW, shape={"layers": 4})
    spec = experiment.spec()
    weights = list(spec.model.parameters())
    total, held = sum(weight.numel() for weight in weights), []

    def read(name):
        held.append(sum(getattr(each, "ds_tensor", each).numel() for each in weights if not each.is_meta))
        return spec.initial_weight(name)

    strategy = layout.start(replace(spec, initial_weight=read), layout.arrange(spec, 2), None)
    strategy.train_step(experiment.batch(1, slice(strategy.share.first, None, strategy.share.stride)), 1, 1.0)
    saved_bytes = sum(local(tensor).untyped_storage().nbytes() for tensor in strategy.state().values())
    return max(held) / total, saved_bytes / (3 * 4 * total)  # weights and two moments, in fp32


@pytest.mark.parametrize("name", ["zero3", "pipeline0"])
def test_each_of_two_ranks_holds_half(name):
    starting, saved = zip(*on_ranks(2, shares_of_the_model_held, LAYOUTS[name]()), strict=True)
    assert 0.4 < max(starting) < 0.51  # only one of the ranks reads the last weight
    assert all(0.49 < each < 0.51 for each in saved)


def most_blocks_gathered(experiment):
    spec, layout = experiment.spec(), DeepSpeed(3)
    strategy = layout.start(spec, layout.arrange(spec, 2), None)
    blocks, counts = spec.model.block_modules(), []

    def count(*_):
        counts.append(sum(any(each.ndim == 2 for each in block.parameters()) for block in blocks))

    for block in blocks:
        block.register_forward_pre_hook(count)
    for step in STEPS:  # DeepSpeed prefetches only once it has seen a step
        strategy.train_step(experiment.batch(step, slice(strategy.share.first, None, 2)), step, 1.0)
    return max(counts)


def test_zero_3_gathers_a_few_blocks_at_a_time():
    assert set(on_ranks(2, most_blocks_gathered, Experiment(shape={"layers": 8}))) <= {1, 2, 3}


def train_in_precisions(folder):
    results = {}
    for name, layout in RESIDENT.items():
        for precision in ("bf16_mixed", "bf16", "fp16_mixed"):
            experiment = Experiment(precision=precision, clip_norm=None, shape=TIED)
            results[name, precision] = train(layout(), experiment, STEPS, folder / name / precision)
    return results


def test_precisions_mean_what_they_mean_in_plain_torch(tmp_path):
    """Under SGD without clipping, the momentum is a sum of gradients, and so shows their scale."""
    exact = train_plainly(Experiment(clip_norm=None, shape=TIED), STEPS)
    for (name, precision), trained in on_ranks(2, train_in_precisions, tmp_path)[0].items():
        label, tolerance = f"{name} in {precision}", 0.004 if precision == "fp16_mixed" else 0.03
        assert trained.losses == pytest.approx(exact.losses, rel=5e-3), label
        assert trained.norms == pytest.approx(exact.norms, rel=2e-3), label
        assert trained.norms[0] != pytest.approx(exact.norms[0], rel=1e-6), f"{label} ran in fp32"
        if precision == "fp16_mixed":
            assert trained.state.pop("scaler/scale") == 2**16
            assert trained.state.pop("scaler/good_steps") == len(STEPS)
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        expected = {key: value.to(dtype) if value.ndim else value for key, value in exact.state.items()}
        assert_same_state(trained.state, expected, label, tolerance)
        if precision == "bf16_mixed":
            weight = trained.state["model/blocks.0.mlp.up.weight"]
            assert not torch.equal(weight, weight.bfloat16().float()), f"{label} lost the fp32 masters"


def train_whole_and_in_parts(layouts, experiment, folder):
    results = {}
    for name, layout in layouts.items():
        whole = train(layout(), experiment, STEPS, folder / name / "whole")
        train(layout(), experiment, STEPS[:1], folder / name / "first")
        results[name] = (whole, train(layout(), experiment, STEPS[1:], folder / name / "rest", folder / name / "first"))
    return results


@pytest.mark.parametrize(
    ("ranks", "precision", "names"),
    [
        (2, "bf16_mixed", ["zero0", "zero2_offload", "zero3", "pipeline1"]),
        (2, "bf16", list(RESIDENT)),
        (3, "fp32", ["zero0", "zero1", "zero2", "zero3", "zero3_offload"]),
        (6, "fp32", ["pipeline0", "pipeline1"]),
    ],
)
def test_a_resume_repeats_every_bit(tmp_path, ranks, precision, names):
    experiment = Experiment(ADAMW, precision, rows=12, shape=TIED | {"dropout": 0.1})
    layouts = {name: LAYOUTS[name] for name in names}
    for name, (whole, rest) in on_ranks(ranks, train_whole_and_in_parts, layouts, experiment, tmp_path)[0].items():
        assert (rest.losses, rest.norms) == (whole.losses[1:], whole.norms[1:]), name
        assert_same_state(rest.state, whole.state, name, tolerance=0)


def hand_over(layouts, experiment, folder):
    """A checkpoint from before any update, then one step under each layout."""
    train(DeepSpeed(3), experiment, [], folder / "0")
    for step, layout in enumerate(layouts, 1):
        trained = train(layout, experiment, [step], folder / str(step), folder / str(step - 1))
    return trained


def test_state_passes_between_engines(tmp_path):
    experiment = Experiment(partial(NAdamW, lr=1e-2, eps=1e-5), shape=TIED)
    layouts = [DeepSpeed(2), Mesh(zero_stage=3), DeepSpeed(3), DeepSpeed(0), DeepSpeed(1)]
    layouts += [DeepSpeedPipeline(2, 1), Mesh(), DeepSpeedPipeline(2, 0)]
    trained = on_ranks(2, hand_over, layouts, experiment, tmp_path)[0]
    expected = train_plainly(experiment, range(1, len(layouts) + 1))
    assert_same_state(trained.state, expected.state, "after the last", tolerance=1e-4)


def test_a_bad_gradient_on_one_rank_skips_the_update_on_all(tmp_path):
    experiments = [Experiment(ADAMW, shape=TIED, poisoned_step=2)]
    expected = train_plainly(experiments[0], [1, 3])
    for results in on_ranks(2, train_each, LAYOUTS, experiments, tmp_path):
        for (name, _), trained in results.items():
            assert [math.isfinite(norm) for norm in trained.norms] == [True, False, True], name
            assert_same_state(trained.state, expected.state, name, tolerance=1e-4)


def test_a_bad_gradient_in_16_bits(tmp_path):
    experiments = [Experiment(ADAMW, precision, poisoned_step=2) for precision in ("bf16", "fp16_mixed")]
    for (name, index), trained in on_ranks(2, train_each, RESIDENT, experiments, tmp_path)[0].items():
        assert [math.isfinite(norm) for norm in trained.norms] == [True, False, True], name
        assert trained.state["optimizer/head.output.weight/step"] == 2
        assert index == 0 or trained.state["scaler/scale"] == 2**15
