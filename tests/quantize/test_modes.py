"""Each mode's layers against its equations, computed in float64."""

from functools import partial
from itertools import product

import pytest
import torch

from lmexp.errors import UserError
from lmexp.models import Decoder, materialise, meta_parameters
from lmexp.optim import AdamW8bit, Muon
from lmexp.parallel.dims import ParallelDims
from lmexp.quantize import BitNet, Int8Mixed, Int8Weights
from lmexp.quantize.int8 import quantize_rows
from tests.quantize.support import Products, filled

IDS = torch.arange(16).view(2, 8)
LINEARS = 2 * 7  # in the blocks


def meta_decoder(**options):
    with meta_parameters():
        return Decoder(vocab_size=50, width=32, layers=2, heads=2, **options)


def decoder(mode=None, **options):
    return filled(meta_decoder(**options), mode)


def by_rows(matrix):
    scales = matrix.abs().amax(dim=1, keepdim=True) / 127
    return ((matrix / scales).round() * scales).double()


def both_passes(mode):
    """A layer's X, A and G, and what it gives for Y, dX and dA."""
    torch.manual_seed(0)
    layer = decoder(mode).blocks["0"].mlp.up
    inputs, upstream = torch.randn(2, 9, 32, requires_grad=True), torch.randn(2, 9, 128)
    outputs = layer(inputs)
    outputs.backward(upstream)
    weight = decoder().blocks["0"].mlp.up.weight.detach()
    results = [outputs.detach().flatten(0, 1), inputs.grad.flatten(0, 1), layer.weight.grad]
    return inputs.detach().flatten(0, 1), weight, upstream.flatten(0, 1), results


def assert_equal_to(results, expected):
    torch.testing.assert_close(results, [each.float() for each in expected])


@pytest.mark.parametrize("switches", list(product([False, True], repeat=3)))
def test_int8_mixed(switches):
    x, a, g, results = both_passes(Int8Mixed(False, *switches))
    operands = zip(switches, [(x, a.T), (g, a), (g.T, x)], strict=True)
    assert_equal_to(results, [by_rows(p) @ by_rows(q.T).T if int8 else p @ q for int8, (p, q) in operands])


def test_int8_mixed_equals_torchao():
    from torchao.prototype import quantized_training as ao

    x, a, g, results = both_passes(Int8Mixed())
    layer = ao.Int8MixedPrecisionTrainingLinear(32, 128, False, config=ao.Int8MixedPrecisionTrainingConfig())
    layer.weight.data = a
    outputs = layer(x.requires_grad_())
    outputs.backward(g)
    assert_equal_to(results, [outputs.detach(), x.grad, layer.weight.grad])


@pytest.mark.parametrize("activations", ["float", "nearest"])
def test_int8_weights(activations):
    x, a, g, results = both_passes(Int8Weights(activations=activations))
    inputs = x.double() if activations == "float" else by_rows(x)
    assert_equal_to(results, [inputs @ by_rows(a).T, g.double() @ by_rows(a), g.T @ x])


def test_bitnet():
    x, a, g, results = both_passes(BitNet())
    scaled = (a.abs().mean() * (a / a.abs().mean()).round().clamp(-1, 1)).double()
    assert_equal_to(results, [by_rows(x) @ scaled.T, g.double() @ scaled, g.double().T @ by_rows(x)])


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("mode", "count"),
    [
        (Int8Mixed(), 3 * LINEARS),
        (Int8Mixed(head=True), 3 * LINEARS + 4),  # the head's logits are computed again in the backward pass
        (BitNet(), LINEARS),
        (Int8Weights(activations="stochastic"), LINEARS),
    ],
)
def test_int8_products_really_run(mode, count, autocast):
    model = decoder(mode)
    with Products() as products:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(IDS, targets=IDS)
        loss.backward()
    assert products.int8 == count
    if isinstance(mode, Int8Mixed):  # and no float product, but the head's
        assert all(50 in shape and not mode.head for shape in products.float_shapes)


@pytest.mark.parametrize("mode", [Int8Mixed(stochastic=True), Int8Weights(activations="stochastic")])
def test_stochastic_products_are_unbiased_and_off_in_evaluation(mode):
    torch.manual_seed(0)
    layer, inputs = decoder(mode).blocks["0"].mlp.up.requires_grad_(False), torch.randn(4, 32)
    exact = inputs @ (layer.weight * 1).T
    error_of_one = (layer(inputs) - exact).norm()
    assert (sum(layer(inputs) for _ in range(400)) / 400 - exact).norm() < error_of_one / 10
    assert torch.equal(layer.eval()(inputs), layer(inputs))


@pytest.mark.parametrize("mode", [Int8Mixed(), Int8Weights(activations="nearest"), BitNet()])
def test_zero_weights_and_biases_learn(mode):
    model = decoder(mode, zero_init_outputs=True, bias=True)
    model(IDS, targets=IDS).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert all(parameter.grad.any() for parameter in model.blocks["0"].mlp.down.parameters())


def test_int8_weights_hold_no_float_copy():
    model = decoder(Int8Weights(head=True))
    optimizer, saved = AdamW8bit(model.parameters()), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        model(IDS, targets=IDS).backward()
    optimizer.step()
    assert not [each for each in saved if type(each) is torch.Tensor and each.shape in [(128, 32), (32, 128)]]
    for layer in (layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)):
        held = {key: (part.dtype, part.numel()) for key, part in vars(layer.weight).items() if torch.is_tensor(part)}
        assert held == {"codes": (torch.int8, layer.weight.numel()), "scales": (torch.float32, len(layer.weight))}
        assert layer.weight.data_ptr() == 0
        assert not [value for value in vars(layer).values() if torch.is_tensor(value)] + list(layer.buffers())


def test_an_int8_weight_refuses_an_update_that_would_be_lost():
    with pytest.raises(NotImplementedError, match="float copy"):
        decoder(Int8Weights()).blocks["0"].mlp.up.weight.detach().add_(1)


def test_floats_stand_for_codes_and_scales_exactly():
    torch.manual_seed(0)
    rows = quantize_rows(torch.randn(200_000, 4) * torch.rand(200_000, 1) ** 4, stochastic=True)
    for stochastic in (False, True):
        torch.testing.assert_close(quantize_rows(rows.dequantize(), stochastic), rows, atol=0, rtol=0)


def test_bitnet_input_norms_replace_the_blocks_own():
    block = decoder(BitNet(input_norms=True)).blocks["0"]
    norms = [name for name, _ in block.named_parameters() if "norm" in name]
    assert len(norms) == 7
    assert all(name.endswith(".input_norm.weight") for name in norms)
    inputs = torch.randn(3, 32)
    normalised = inputs / (inputs.square().mean(dim=1, keepdim=True) + 1e-5).sqrt()
    torch.testing.assert_close(block.mlp.up(inputs), decoder(BitNet()).blocks["0"].mlp.up(normalised))


class Held(dict):
    read = dict.__getitem__
    shapes = property(lambda self: {name: tuple(weight.shape) for name, weight in self.items()})


@pytest.mark.parametrize(("mode", "tolerance"), [(Int8Weights(head=True), 1e-6), (BitNet(), 0.01), (Int8Mixed(), 0.01)])
def test_exported_weights_give_the_trained_function(mode, tolerance):
    model = decoder(mode)
    weights, _ = mode.export(model, Held({name: weight.detach() * 1 for name, weight in model.named_parameters()}))
    logits = model(IDS)
    assert (materialise(meta_decoder(), weights.read)(IDS) - logits).norm() < tolerance * logits.norm()


@pytest.mark.parametrize("mode", [BitNet(input_norms=True), BitNet(head=True)])
def test_export_says_when_no_plain_model_is_equivalent(mode):
    model = decoder(mode, tie_embeddings=True)
    assert mode.export(model, Held(model.named_parameters()))[0] is None


@pytest.mark.parametrize(
    ("mode", "options", "optimizer", "shard", "tensor", "fix"),
    [
        (Int8Weights(), {}, Muon, 1, 1, "optimizer=adamw_bf16_sr"),
        (Int8Weights(), {}, AdamW8bit, 3, 1, "3 ranks do not divide the 32 rows of blocks.0.attention.q"),
        (Int8Weights(head=True), {"tie_embeddings": True}, AdamW8bit, 1, 1, "quantize.head=false"),
        (BitNet(input_norms=True), {"post_norm": True}, Muon, 1, 1, "quantize.input_norms=false"),
        (Int8Mixed(), {}, Muon, 1, 2, "parallel=fsdp"),
    ],
)
def test_what_cannot_work_is_refused(mode, options, optimizer, shard, tensor, fix):
    with pytest.raises(UserError, match=fix):
        mode.apply(meta_decoder(**options))
        mode.check(partial(optimizer), ParallelDims(1, (range(2),), 1, shard, tensor, 1, 1))


def test_matrices_outside_linear_layers_are_not_silently_left_in_float():
    model = meta_decoder()
    model.blocks["1"].mlp.experts = torch.nn.Bilinear(4, 4, 4)
    with pytest.raises(UserError, match=r"blocks\.1\.mlp\.experts is a Bilinear"):
        Int8Mixed().apply(model)
