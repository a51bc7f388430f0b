import math
import weakref
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from lmexp.contracts import IGNORED
from lmexp.errors import UserError
from lmexp.models import Context, compute_dtype
from lmexp.models.kernels import cross_entropy, loss
from lmexp.models.logits import LinearLogits
from lmexp.objectives import CrossEntropy
from lmexp.plan.activations import activation_bytes
from tests.models.helpers import VOCABULARY, decoder, token_ids, uneven_targets

IDS = token_ids(rows=3)
TARGETS = uneven_targets(IDS)


@pytest.fixture(autouse=True)
def several_chunks_and_tiles(monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_LOGITS_ON_CPU", 8 * VOCABULARY)
    for module in (loss, cross_entropy):
        monkeypatch.setattr(module, "TILE_LOGITS_ON_CPU", 3 * VOCABULARY)


def plain_loss(model, targets=TARGETS):
    return functional.cross_entropy(model(IDS).float().mT, targets, reduction="sum")


def gradients(model, value):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(value, trained, retain_graph=True)])


def fused(output, hidden, targets):
    inputs = hidden.to(compute_dtype(hidden))
    return loss.summed_loss(inputs, output.weight, targets, cross_entropy.tiled_cross_entropy_, VOCABULARY)


def logits_of(model, targets=TARGETS):
    return model.chunked_logits(IDS, Context(IDS, None, targets))


def tempered(temperature):
    def token_losses(logits, targets):
        return {
            "loss": functional.cross_entropy(logits / temperature, targets, reduction="none"),
            "top": logits.amax(1),
        }

    return token_losses


def plainly(token_losses, model, targets=TARGETS):
    losses = token_losses(model(IDS).float().flatten(0, 1), targets.clamp(min=0).flatten())["loss"]
    return losses.view_as(targets) * (targets != IGNORED)


@contextmanager
def watching(see):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if torch.is_tensor(result):
                see(func.overloadpacket.__name__, args, result)
            return result

    with Watch():
        yield


def distance(ours, theirs):
    return (ours - theirs).norm() / theirs.norm()


@pytest.mark.parametrize("head", ["untied", "tied", "frozen", "watched"])
@pytest.mark.parametrize("targets", [TARGETS, IDS.roll(1)], ids=["masked", "whole"])
def test_loss_and_gradients_equal_plain_torch(head, targets):
    model = decoder(tie_embeddings=head == "tied")
    model.head.output.requires_grad_(head != "frozen")
    if head == "watched":
        model.head.output.register_forward_hook(lambda *_: None)
    ours, theirs = model(IDS, None, targets), plain_loss(model, targets)
    torch.testing.assert_close(ours, theirs)
    for upstream in (0.37, -2.0):  # the second pass finds the gradients anew
        assert distance(gradients(model, ours * upstream), gradients(model, theirs * upstream)) < 1e-5
    rows = functional.cross_entropy(model(IDS).mT, targets, reduction="none").sum(dim=1)
    torch.testing.assert_close(model(IDS, None, targets, per_row=True), rows)


@pytest.mark.parametrize("kernel", [cross_entropy.cross_entropy_, cross_entropy.fusable_cross_entropy_])
def test_masking_as_accelerators_do_equals_plain_torch(kernel):
    logits = torch.randn(48, VOCABULARY, requires_grad=True)
    expected = functional.cross_entropy(logits, TARGETS.flatten(), reduction="none")
    gradient = logits.detach().clone()
    torch.testing.assert_close(kernel(gradient, TARGETS.flatten(), 3.0), expected)
    torch.testing.assert_close(gradient, torch.autograd.grad(3 * expected.sum(), logits)[0])


@pytest.mark.parametrize("kernel", ["cross_entropy_", "fusable_cross_entropy_", "tiled_cross_entropy_"])
@pytest.mark.parametrize("on_a_cpu", [True, False])
def test_z_loss_in_the_kernel_equals_plain_torch(kernel, on_a_cpu, monkeypatch):
    if not on_a_cpu:
        monkeypatch.setattr(loss, "with_targets", lambda *_: None)
    monkeypatch.setattr(LinearLogits, "_kernel", staticmethod(getattr(cross_entropy, kernel)))
    ours = logits_of(model := decoder()).with_z_loss(0.05)
    theirs = {
        "cross_entropy": plain_loss(model),
        "z_loss": 0.05 * model(IDS)[TARGETS != IGNORED].logsumexp(dim=1).square().sum(),
    }
    theirs["loss"] = sum(theirs.values())
    torch.testing.assert_close(ours, theirs)
    assert distance(gradients(model, ours["loss"]), gradients(model, theirs["loss"])) < 1e-5


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.02), (torch.float16, 0.003)])
def test_mixed_precision_takes_the_loss_in_fp32(dtype, tolerance):
    model = decoder()
    with torch.autocast("cpu", dtype):
        ours, theirs = model(IDS, None, TARGETS), plain_loss(model)
    torch.testing.assert_close(ours, theirs)
    assert distance(gradients(model, ours), gradients(model, theirs)) < tolerance


@pytest.mark.parametrize("head", ["trained", "frozen"])
@pytest.mark.parametrize("way", ["log_probabilities", "map"])
def test_tokens_can_be_weighed_afterwards(head, way):
    model, weights, temperature = decoder(), torch.randn(TARGETS.shape), torch.ones((), requires_grad=True)
    model.head.output.requires_grad_(head == "trained")
    logits, theirs = logits_of(model), plainly(tempered(temperature), model)
    ours = logits.map(tempered(temperature))["loss"] if way == "map" else -logits.log_probabilities()
    torch.testing.assert_close(ours, theirs)
    if way == "map":  # these passes leave the head's matrix out, and must leave nothing for the next one
        inputs = temperature, model.head.norm.weight
        torch.testing.assert_close(
            *(torch.autograd.grad(each.sum(), inputs, retain_graph=True) for each in (ours, theirs))
        )
    for _ in range(2):
        assert distance(*(gradients(model, (each * weights).sum()) for each in (ours, theirs))) < 1e-5
    with pytest.raises(UserError, match="second derivative"):
        torch.autograd.grad(ours.sum(), logits.features, create_graph=True)


def test_a_lower_loss_scale_brings_fp16_gradients_into_range():
    output, hidden = nn.Linear(4, VOCABULARY, bias=False), torch.full((1, 8, 4), 30000.0)
    nn.init.zeros_(output.weight)
    targets = torch.zeros(1, 8, dtype=torch.long)
    exact = gradients(output, fused(output, hidden, targets))
    with torch.autocast("cpu", torch.float16):
        value = fused(output, hidden, targets)
    assert not gradients(output, value).isfinite().all()
    assert distance(16 * gradients(output, value / 16), exact) < 0.003


WAYS = {
    "cross_entropy": lambda logits: logits.cross_entropy(),
    "log_probabilities": lambda logits: -logits.log_probabilities().sum(),
    "map": lambda logits: logits.map(tempered(1.0))["loss"].sum(),
    "sums": lambda logits: logits.sums(tempered(1.0))["loss"],
}


@pytest.mark.parametrize("way", WAYS)
def test_chunks_of_the_weight_gradient_are_summed_in_fp32(way, monkeypatch):
    monkeypatch.setattr(loss, "TILES", 1)
    monkeypatch.setattr(loss, "TILE_LOGITS_ON_CPU", 8 * VOCABULARY)
    head, hidden, targets = decoder().head, torch.ones(1, 8 * 300, 32), torch.zeros(1, 8 * 300, dtype=torch.long)
    nn.init.zeros_(head.output.weight)
    with torch.autocast("cpu", torch.bfloat16):
        value = WAYS[way](head.in_chunks(hidden, targets))
    value.backward()
    expected = 8 * 300 * (1 / VOCABULARY - 1)  # bf16 would stall at 2048
    assert head.output.weight.grad[0, 0].item() == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("device", "dtype"), [("cpu", torch.float32), ("meta", torch.bfloat16)])
def test_each_chunk_adds_to_the_weight_gradient_in_its_product(way, device, dtype, monkeypatch):
    if device == "meta" and torch.__version__ < "2.13":
        pytest.skip("the meta device lacks this product")
    monkeypatch.setattr(loss, "CHUNK_LOGITS_ON_ACCELERATORS", 8 * VOCABULARY)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device_type=None: False)  # meta has none
    monkeypatch.setattr(torch.autocast, "__init__", lambda *_, **__: None)
    monkeypatch.setattr(torch.autocast, "__enter__", lambda *_: None)
    monkeypatch.setattr(torch.autocast, "__exit__", lambda *_: None)
    head, hidden, products = decoder().head.to(device), torch.randn(3, 16, 32).to(device, dtype), []
    logits = head.in_chunks(hidden.requires_grad_(), TARGETS.to(device))
    logits.most_targets = count = int((TARGETS != IGNORED).sum())

    def see(name, args, result):
        if "mm" in name and result.size(0) >= VOCABULARY:
            products.append((args[-2 if isinstance(args[-1], torch.dtype) else -1].size(0), result))

    with watching(see):
        WAYS[way](logits).backward()
    assert len(products) <= math.ceil(count / 8) and sum(tokens for tokens, _ in products) == count
    assert len({(each.untyped_storage()._cdata, each.dtype) for _, each in products}) == 1
    assert products[0][1].dtype == head.output.weight.grad.dtype == torch.float32


def test_an_accelerator_takes_the_hosts_count_only_of_the_targets_that_it_counted():
    logits = logits_of(decoder(), TARGETS.clone())
    logits.most_targets = 40
    assert logits.of(logits.features, logits.targets).most_targets == 40
    assert logits.of(logits.features, IDS).most_targets is None
    logits.targets.clamp_(min=0)
    assert logits.most_targets is None


def test_a_subclass_that_adds_to_the_losses_keeps_the_fused_kernel():
    class Doubled(CrossEntropy):
        def losses(self, logits):
            return {name: 2 * each for name, each in super().losses(logits).items()}

    model, names = decoder(), set()
    with watching(lambda name, *_: names.add(name)):
        values = Doubled().losses(logits_of(model))
    torch.testing.assert_close([values["loss"], values["train/cross_entropy"]], [2 * plain_loss(model)] * 2)
    assert "_softmax" in names and "logsumexp" not in names


def test_an_unlikely_target_has_a_finite_loss():
    logits = torch.tensor([[0.0, -300.0]])
    assert cross_entropy.tiled_cross_entropy_(logits, torch.tensor([1]), 1.0).item() == 300
    assert logits.tolist() == [[1, -1]]


@pytest.mark.parametrize("watched", [False, True])
def test_a_batch_without_targets_gives_zero_and_still_reaches_every_weight(watched):
    model = decoder()
    if watched:
        model.head.output.register_forward_hook(lambda *_: None)
    value = model(IDS, None, torch.full_like(IDS, IGNORED))
    assert value == 0 and not gradients(model, value).any()


def test_logits_exist_a_chunk_at_a_time_and_only_for_targets():
    heights = []

    def see(name, args, result):
        if name == "mm" and result.size(1) == VOCABULARY:
            heights.append(len(result))

    model = decoder()
    with watching(see):
        model(IDS, None, TARGETS).backward()
    assert max(heights) == 8 and sum(heights) == (TARGETS != IGNORED).sum()


@pytest.mark.parametrize("mixed", [False, True])
def test_the_estimate_of_the_heads_memory_is_near_its_peak(mixed, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(loss, "CHUNK_LOGITS_ON_CPU", 128 * VOCABULARY)
    model, targets, hidden = decoder(), token_ids(32), torch.randn(32, 16, 32, requires_grad=True)
    given = [tensor.untyped_storage() for tensor in (targets, hidden, *model.parameters())]
    alive, totals = weakref.WeakSet(given), []

    def see(name, args, result):
        alive.add(result.untyped_storage())
        totals.append(sum(storage.nbytes() for storage in alive if storage not in given))

    with watching(see), torch.autocast("cpu", enabled=mixed):
        model.head.in_chunks(model.head.features(hidden, None), targets).cross_entropy().backward()
    estimate = activation_bytes(model, 32, 16, 2 if mixed else 4, "cpu", mixed).head
    assert estimate == pytest.approx(max(totals) + hidden.nbytes, rel=0.2)


@pytest.mark.parametrize("backend", [None, pytest.param("aot_eager", marks=pytest.mark.full)])
@pytest.mark.parametrize("cap", [None, 2.0])
def test_a_function_of_the_logits_keeps_none_for_the_backward_pass(backend, cap):
    torch.compiler.reset()
    head, hidden = decoder(width=4, heads=1, logit_cap=cap).head, torch.randn(8, 16, 4, requires_grad=True)
    head.compile_backend, targets = backend, token_ids(8)
    head.in_chunks(hidden, targets).map(tempered(2.0))
    with torch.profiler.profile(profile_memory=True) as profile:
        _values = head.in_chunks(hidden, targets).map(tempered(2.0))
    held = sum(each.nbytes() for each in profile.profiler.kineto_results.events() if each.name() == "[memory]")
    generators = 64 * torch.get_rng_state().nbytes * (backend is None)  # of which each tile's checkpoint has the state
    assert 0 < held - generators < targets.numel() * VOCABULARY


def broken(temperature):
    def token_losses(logits, targets):
        torch._dynamo.graph_break()
        return tempered(temperature)(logits, targets)

    return token_losses


@pytest.mark.full
@pytest.mark.parametrize(
    ("way", "function", "cap"),
    [
        ("sums", tempered, None),
        ("map", tempered, None),
        ("map", tempered, 2.0),
        ("sums", broken, None),
        ("map", broken, 2.0),
    ],
)
def test_a_compiled_function_follows_a_tensor_and_any_count_of_targets_without_a_new_graph(way, function, cap):
    torch.compiler.reset()
    model, graphs = decoder(logit_cap=cap), []
    model.head.compile_backend = counter = CompileCounterWithBackend("aot_eager")
    for step in range(1, 4):
        targets, temperature = IDS.masked_fill(torch.arange(16) < 2 * step + 1, IGNORED), torch.tensor(1 + step / 7)
        ours = getattr(logits_of(model, targets), way)(function(temperature))["loss"].sum()
        theirs = plainly(tempered(temperature), model, targets).sum()
        torch.testing.assert_close(ours, theirs)
        assert distance(gradients(model, ours), gradients(model, theirs)) < 1e-5
        graphs.append(counter.frame_count)
    assert graphs[0] == graphs[-1] and (function is broken or graphs[0] == 1)


@pytest.mark.full
def test_the_compiled_loss_and_blocks_equal_the_eager_ones():
    model = decoder(kv_heads=2, layers=1)
    positions = torch.arange(16).repeat(3, 1) % 7
    expected = model(IDS, positions, TARGETS)
    model.head.compile_backend = "inductor"
    model.blocks["0"].compile(fullgraph=True)
    compiled = model(IDS, positions, TARGETS)
    torch.testing.assert_close(compiled, expected)
    compiled.backward()
    ours = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    assert distance(ours, gradients(model, expected)) < 1e-5


def test_a_loss_under_inference_mode():
    model = decoder()
    with torch.inference_mode():
        ids = torch.arange(6)[None]
        expected = functional.cross_entropy(model(ids)[0], ids[0], reduction="sum")
        torch.testing.assert_close(model(ids, targets=ids), expected)
