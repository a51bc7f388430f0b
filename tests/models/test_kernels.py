import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from lmexp.models.decoder.positions import angles, rope_tables
from lmexp.models.kernels.attention import dense_mask
from lmexp.models.kernels.fused import ApplyRoPE, MatmulAttention, RMSNorm, squared_relu


def assert_same_with_gradients(ours, theirs, inputs, tolerance):
    upstream = torch.randn_like(theirs)
    found, expected = ((output, *torch.autograd.grad(output, inputs, upstream)) for output in (ours, theirs))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_rms_norm_equals_torchs(dtype, tolerance):
    torch.manual_seed(0)
    norm = RMSNorm(24, eps=0.1, dtype=dtype)
    torch.nn.init.normal_(norm.weight)
    heads = (torch.randn(2, 5, 3, 24, dtype=dtype) + 1).transpose(1, 2).requires_grad_()
    theirs = torch.rms_norm(heads, (24,), norm.weight, 0.1)
    assert_same_with_gradients(norm(heads), theirs, (heads, norm.weight), tolerance)


def test_squared_relu_equals_torchs():
    inputs = torch.linspace(-3, 3, 25, requires_grad=True)
    assert_same_with_gradients(squared_relu(inputs), inputs.relu().square(), inputs, 1e-6)


def test_rotation_equals_a_complex_product():
    heads, angle = torch.randn(2, 3, 5, 8, requires_grad=True), angles(torch.arange(10).view(2, 5), 8, 100.0)
    turned = torch.complex(*heads.chunk(2, dim=-1)) * torch.exp(1j * angle[:, None])
    theirs = torch.cat([turned.real, turned.imag], dim=-1)
    assert_same_with_gradients(ApplyRoPE.apply(heads, *rope_tables(angle, torch.float32)), theirs, heads, 1e-5)


@pytest.mark.parametrize("positions", [[[0, 1, 2, 3, 4]], [[0, 1, 0, 1, 2], [0, 1, 2, 3, 0]]])
def test_attention_by_products_equals_torchs(positions):
    inputs = [torch.randn(2, 5, 3, 8).transpose(1, 2).requires_grad_() for _ in "qkv"]
    mask = dense_mask(torch.tensor(positions), torch.float32)
    theirs = scaled_dot_product_attention(*inputs, mask)
    assert_same_with_gradients(MatmulAttention.apply(*inputs, mask), theirs, inputs, 1e-5)
