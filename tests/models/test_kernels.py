from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from lmexp.models.kernels import flex
from lmexp.models.kernels.attention import dense_mask, first_keys
from lmexp.models.kernels.fused import ApplyRoPE, RMSNorm, squared_relu
from lmexp.models.kernels.strips import StripAttention
from lmexp.models.positions import angles, rope_tables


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


@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize(
    ("documents", "window"),
    [
        ([[5]], None),
        ([[300]], None),
        ([[600]], 150),
        ([[2, 3], [4, 1]], None),
        ([[70, 130, 50], [65, 128, 57]], None),
        ([[270, 200, 130], [400, 200]], None),
    ],
)
def test_attention_by_strips_equals_torchs(documents, window, kv_heads):
    torch.manual_seed(0)
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in documents])
    inputs = [
        torch.randn(2, positions.size(1), heads, 8).transpose(1, 2).requires_grad_()
        for heads in (4, kv_heads, kv_heads)
    ]
    mask = dense_mask(positions, torch.float32, window)
    for_torch = partial(scaled_dot_product_attention, *inputs, mask, enable_gqa=True)
    ours = StripAttention.apply(*inputs, mask, first_keys(positions, window).tolist())
    assert_same_with_gradients(ours, for_torch(), inputs, 1e-5)
    if len(documents) == 1 and not window:
        assert_same_with_gradients(StripAttention.apply(*inputs, None, []), for_torch(), inputs, 1e-5)


@pytest.mark.full
def test_short_rows_keep_off_flex_attentions_decoding_kernel_which_may_not_fit_grouped_heads(monkeypatch):
    """torch's own rule is asked, with the options that it would be given."""
    from torch._inductor.kernel.flex.flex_decoding import _use_flex_decoding
    from torch._inductor.sizevars import SizeVarAllocator
    from torch._inductor.virtualized import V

    monkeypatch.setattr("torch.nn.attention.flex_attention.flex_attention", lambda *tensors, **named: named)
    q, v, mask = torch.empty(1, 8, 100, 16), torch.empty(1, 2, 100, 16), flex.block_mask(torch.arange(100)[None])
    given = flex._attend(q, v, v, mask)
    nodes = [SimpleNamespace(get_size=each.size) for each in (q, mask.kv_indices, v)]
    with V.set_graph_handler(SimpleNamespace(sizevars=SizeVarAllocator())):
        assert _use_flex_decoding(*nodes, {}, True)
        assert not _use_flex_decoding(*nodes, given["kernel_options"], given["enable_gqa"])
