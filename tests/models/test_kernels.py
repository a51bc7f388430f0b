import pytest
import torch

from lmexp.models.kernels import RMSNorm, squared_relu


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
