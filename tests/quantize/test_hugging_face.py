"""Models that run transformers' own code."""

import pytest
import torch

from lmexp.errors import UserError
from lmexp.quantize import BitNet, Int8Mixed, Int8Weights
from tests.models.helpers import meta_hf, token_ids, transformers_model
from tests.quantize.support import Products, filled

pytestmark = pytest.mark.full

TRANSPOSED = {"scale_attn_by_inverse_layer_idx": True}  # keeps GPT-2 from becoming the built-in decoder


@pytest.mark.parametrize(
    ("kind", "options", "mode", "products"),
    [
        ("gpt_neox", {}, Int8Mixed(head=True), 3 * 9),
        ("gpt_neox", {}, Int8Weights(activations="nearest"), 8),
        ("gpt2", TRANSPOSED, Int8Mixed(), 3 * 8),
    ],
)
def test_int8_stays_near_the_pretrained_float_model(tmp_path, kind, options, mode, products):
    reference, ids = transformers_model(kind, tmp_path, **options), token_ids()
    model = filled(meta_hf(tmp_path), mode).eval()
    with Products() as counted:
        logits = model(ids)
        logits.square().sum().backward()
    expected = reference(ids).logits
    expected.square().sum().backward()
    assert counted.int8 == products
    assert (logits - expected).norm() < 0.05 * expected.norm()
    ours, theirs = (torch.cat([weight.grad.flatten() for weight in each.parameters()]) for each in (model, reference))
    assert (ours - theirs).norm() < 0.1 * theirs.norm()


@pytest.mark.parametrize("mode", [BitNet(input_norms=True), Int8Weights()])
def test_fresh_weights_are_those_of_the_float_model(tmp_path, mode):
    transformers_model("gpt_neox", tmp_path)
    plain = dict(filled(meta_hf(tmp_path, pretrained=False)).named_parameters())
    for name, weight in filled(meta_hf(tmp_path, pretrained=False), mode).named_parameters():
        expected = torch.ones(weight.shape) if ".input_norm." in name else plain[name]
        torch.testing.assert_close(weight.detach() * 1, expected, atol=5e-4, rtol=0)


def test_stacked_experts_are_refused(tmp_path):
    transformers_model("mixtral", tmp_path, num_local_experts=2)
    with pytest.raises(UserError, match="only plain linear layers"):
        Int8Mixed().apply(meta_hf(tmp_path, wrapped=True))
    with pytest.raises(UserError, match="only to FP8"):
        Int8Mixed().apply(meta_hf(tmp_path))
