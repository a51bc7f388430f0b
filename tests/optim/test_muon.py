from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lmexp.models import LanguageModel
from lmexp.optim import Muon, all_to_all, build_optimizer
from lmexp.optim.muon import WeightLayout, newton_schulz
from tests.harness import on_ranks

SHAPES = [(8, 8), (8, 8), (22, 6), (6, 22), (5, 7), (1, 6)]
SETTINGS = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.2}
NORMUON = {"neuron_beta": 0.8, "cautious_decay": True}
STEPS = 3


def draw(seed, shapes=SHAPES):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def orthogonal(direction):
    """The published iteration, acting on the singular values."""
    left, values, right = torch.linalg.svd(direction.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (left * values @ right).float() * max(1, direction.size(0) / direction.size(1)) ** 0.5


def by_the_equations():
    weights, momenta = draw(0), [0] * len(SHAPES)
    for step in range(1, STEPS + 1):
        for index, gradient in enumerate(draw(step)):
            momenta[index] = 0.9 * momenta[index] + gradient
            weights[index] = weights[index] * (1 - 0.1 * 0.2) - 0.1 * orthogonal(gradient + 0.9 * momenta[index])
    return weights


def train(optimizer, weights, place=lambda tensor: tensor):
    for step in range(1, STEPS + 1):
        for weight, gradient in zip(weights, draw(step), strict=True):
            weight.grad = place(gradient)
        optimizer.step()
    return weights


def test_fp32_follows_the_equations():
    weights = draw(0)
    torch.testing.assert_close(train(Muon(weights, **SETTINGS), weights), by_the_equations())


@pytest.mark.full
@pytest.mark.parametrize("options", [{"nesterov": False}, NORMUON])
def test_the_compiled_step_is_the_same_and_a_schedule_compiles_nothing_anew(options):
    torch.compiler.reset()
    ours, theirs = (Muon(draw(0, SHAPES[:3]), **SETTINGS, **options) for _ in range(2))
    ours.compile_with("aot_eager")
    for step in range(1, STEPS + 1):
        for optimizer in (ours, theirs):
            (group,) = optimizer.param_groups
            group |= {name: value / step for name, value in SETTINGS.items()}
            optimizer.neuron_beta = optimizer.neuron_beta and 0.8 / step
            for weight, gradient in zip(group["params"], draw(step, SHAPES[:3]), strict=True):
                weight.grad = gradient
            with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
                optimizer.step()
    torch.testing.assert_close(*([[*each.state], [*each.state.values()]] for each in (ours, theirs)))


def test_polar_express_lifts_small_singular_values_sooner_and_converges():
    left, right = (torch.linalg.qr(each).Q for each in draw(0, [(16, 16)] * 2))
    matrix = (left * torch.logspace(-2.7, 0, 16) @ right)[None]

    def error(iterations, coefficients):
        return torch.linalg.matrix_norm(newton_schulz(matrix, iterations, coefficients)[0] - left @ right, 2)

    assert error(5, "polar_express") < 0.16 < 0.3 < error(5, "jordan")
    assert error(9, "polar_express") < 1e-3


def by_normuon_with_cautious_decay():
    weights, momenta, squares = draw(0), [0] * len(SHAPES), [0] * len(SHAPES)
    for step in range(1, STEPS + 1):
        for index, gradient in enumerate(draw(step)):
            momenta[index] = 0.9 * momenta[index] + gradient
            plain = orthogonal(gradient + 0.9 * momenta[index])
            squares[index] = 0.8 * squares[index] + 0.2 * plain.square().mean(dim=1, keepdim=True)
            update = plain / squares[index].sqrt()
            update *= plain.norm() / update.norm()
            agrees = update.sign() == weights[index].sign()
            weights[index] = weights[index] - 0.1 * (update + 0.2 * weights[index] * agrees)
    return weights


def test_normuon_and_cautious_decay_follow_the_equations():
    weights = draw(0)
    torch.testing.assert_close(train(Muon(weights, **SETTINGS, **NORMUON), weights), by_normuon_with_cautious_decay())


def test_normuon_finds_the_neurons_of_a_transposed_weight():
    weights = [each.T.contiguous() for each in draw(0)]
    optimizer = Muon([{"params": weights, "matrices": WeightLayout(transposed=True)}], **SETTINGS, **NORMUON)
    train(optimizer, weights, lambda gradient: gradient.T.contiguous())
    torch.testing.assert_close([each.T for each in weights], by_normuon_with_cautious_decay())


def test_bf16_is_close_to_torch_muon():
    ours, theirs = draw(0), draw(0)
    train(Muon(ours, **SETTINGS, compute_dtype=torch.bfloat16), ours)
    train(torch.optim.Muon(theirs, **SETTINGS), theirs)
    torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0)
    assert not torch.allclose(ours[0], by_the_equations()[0], atol=1e-4)


def test_the_companion_is_adamw_with_its_own_settings():
    ours, theirs = draw(0), draw(0)
    settings = {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.3}
    train(Muon([{"params": ours, "matrices": None}], adamw=settings), ours)
    torch.testing.assert_close(ours, train(torch.optim.AdamW(theirs, **settings), theirs))


def test_a_missing_or_zero_gradient_leaves_the_weight():
    unused, flat = weights = draw(0)[:2]
    flat.grad = torch.zeros_like(flat)
    Muon([{"params": [unused], "weight_decay": 0.5}, {"params": [flat]}]).step()
    torch.testing.assert_close(weights, draw(0)[:2], atol=0, rtol=0)


def test_a_vector_that_is_not_marked_for_adamw_is_refused():
    with pytest.raises(ValueError, match="build_optimizer"):
        Muon([torch.zeros(3)])


def train_under_each_sharding():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    layouts = {
        "ddp": None,
        "fsdp": (line, [Shard(0)]),
        "hsdp": (square, [Replicate(), Shard(0)]),
        "tp rows": (square, [Replicate(), Shard(1)]),
        "fsdp x tp rows": (square, [Shard(0), Shard(1)]),
        "fsdp x tp columns": (square, [_StridedShard(0, split_factor=2), Shard(0)]),
    }

    def distribute(tensor, layout):
        return distribute_tensor(tensor, *layout, src_data_rank=None) if layout else tensor

    results = {}
    for name, layout in layouts.items():
        for round_size in (all_to_all.ROUND_ELEMENTS_PER_RANK, 1):
            place = partial(distribute, layout=layout)
            weights = [place(weight) for weight in draw(0)]
            optimizer = Muon(weights, **SETTINGS)
            optimizer.share_work(dist.group.WORLD)
            with (
                mock.patch.object(all_to_all, "ROUND_ELEMENTS_PER_RANK", round_size),
                mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as collective,
                mock.patch.object(optimizer, "_orthogonalise", wraps=optimizer._orthogonalise) as work,
            ):
                train(optimizer, weights, place)
            calls = [call.args for call in collective.call_args_list]
            results[name, round_size == 1] = {
                "weights": [weight.full_tensor() if layout else weight for weight in weights],
                "collectives": len(calls) / STEPS,
                "matrices": sum(len(call.args[0]) for call in work.call_args_list) / STEPS,
                "bytes": sum(4 * (sum(sent) - sent[dist.get_rank()]) for _, _, _, sent, _ in calls) / STEPS,
                "reported_bytes": optimizer.bytes_per_step,
            }
            weights = [place(weight) for weight in draw(0)]
            optimizer = Muon(weights, **SETTINGS, **NORMUON)
            optimizer.share_work(dist.group.WORLD)
            with mock.patch.object(all_to_all, "ROUND_ELEMENTS_PER_RANK", round_size):
                train(optimizer, weights, place)
            results[name, round_size == 1] |= {
                "normuon": [weight.full_tensor() if layout else weight for weight in weights],
                "squares": [optimizer.state[weight]["neuron_squares"] for weight in weights],
            }
    return results


def test_ranks_share_the_work_on_whole_matrices():
    ranks, expected = on_ranks(4, train_under_each_sharding), by_the_equations()
    for layout, in_rounds in ranks[0]:
        results = [rank[layout, in_rounds] for rank in ranks]
        for result in results:
            torch.testing.assert_close(result["weights"], expected, msg=lambda text, at=layout: f"{at}: {text}")
            assert result["collectives"] == (1 if layout == "ddp" else 2) * (2 if in_rounds else 1)
            assert result["bytes"] == result["reported_bytes"]
            assert result["matrices"] >= 1
            torch.testing.assert_close(result["normuon"], by_normuon_with_cautious_decay())
            torch.testing.assert_close(result["squares"], results[0]["squares"], atol=0, rtol=0)
        assert sum(result["matrices"] for result in results) == len(SHAPES)


def logical_matrices(family, weight):
    """q, k and v as transformers' forward passes slice them, for 4 heads of 8."""
    if family == "GPT2":
        return [part.T for part in weight.chunk(3, dim=1)]
    if family == "Phi3":
        return list(weight.split([32, 16, 16]))
    return [part.reshape(32, 32) for part in weight.view(4, 24, 32).chunk(3, dim=1)]


@pytest.mark.full
def test_fused_projections_are_taken_apart():
    import transformers

    sizes = {"vocab_size": 20, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    for family, blocks, layer, own in [
        ("GPT2", "h", "attn.c_attn", {}),
        ("Phi3", "layers", "self_attn.qkv_proj", {"num_key_value_heads": 2, "pad_token_id": 0}),
        ("GPTNeoX", "layers", "attention.query_key_value", {}),
    ]:
        model = transformers.AutoModel.from_config(getattr(transformers, f"{family}Config")(**sizes, **own))
        model.block_modules = partial(list, getattr(model, blocks))
        model.is_norm_or_bias = partial(LanguageModel.is_norm_or_bias, model)
        weight = model.get_parameter(f"{blocks}.0.{layer}.weight").data.zero_()
        gradient = model.get_parameter(f"{blocks}.0.{layer}.weight").grad = draw(0, [weight.shape])[0]
        build_optimizer(model, partial(Muon, lr=1.0)).step()
        expected = [-orthogonal(part) for part in logical_matrices(family, gradient)]
        torch.testing.assert_close(logical_matrices(family, weight), expected)
