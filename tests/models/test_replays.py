"""Decoding as CUDA graphs. In their place, operators are recorded and run again on the same memory, with no Python."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lmexp.models import MLP, Attention, batching, cache, generate_texts
from lmexp.models.kernels import graphs
from lmexp.modern import ModernAttention, ModernEmbedding
from tests.models.helpers import SHAPES, Numbers, decoder

PROMPTS = [[20, 21, *range(30 + length, 30 + 2 * length)] for length in range(1, 8)]


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        assert all(torch.is_tensor(each) for each in tree_leaves(result)), "a capture may not read the device"
        self.calls += [] if operator.is_view else [(operator, args, kwargs or {}, result)]
        return result

    def replay(self):
        self.replays += 1
        for operator, args, kwargs, result in self.calls if self.replays > 1 else ():  # recording has run them once
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                old.copy_(new)


@pytest.fixture
def replayed(monkeypatch):
    """The graphs that generating makes, once it is known that they change no reply."""
    recordings = []

    def capture(function, device):
        with Recording() as recording:
            result = function()
        recordings.append(recording)
        return recording.replay, result

    def generate(build, stops=range(6), prompts=PROMPTS):
        expected = generate_texts(build(), Numbers(stop_ids=tuple(stops)), prompts, max_tokens=30)
        monkeypatch.setattr(graphs, "captures", lambda device: True)
        monkeypatch.setattr(graphs, "capture", capture)
        assert generate_texts(build(), Numbers(stop_ids=tuple(stops)), prompts, max_tokens=30) == expected
        return recordings

    return generate


class Alibi(Attention):
    def attend(self, hidden, context):
        heads = context.attend(*self.qkv(hidden, context), score_mod=lambda score, _, query, key: score - query + key)
        return heads.transpose(1, 2).flatten(2)


MODELS = SHAPES | {
    "windows": {"sliding_window": 3},
    "looks_back": {"attention": ModernAttention, "embedding": ModernEmbedding},
    "score_mod": {"attention": Alibi},
}


@pytest.mark.parametrize("name", MODELS)
def test_no_reply_changes_as_rows_end_join_and_outgrow_their_room(replayed, monkeypatch, name):
    monkeypatch.setattr(batching, "MOST_ROWS", 4)
    monkeypatch.setattr(cache, "SPARE_TOKENS", 9)
    recordings = replayed(lambda: decoder(**{"seq_len": 64} | MODELS[name]))
    assert len(recordings) > 2 and max(each.replays for each in recordings) > 2


def test_one_graph_serves_until_the_room_is_full(replayed):
    (recording,) = replayed(lambda: decoder(seq_len=64), stops=())
    assert recording.replays == 30 - 4  # the prompts, a first token in these shapes, and two that are watched


def test_a_capture_follows_a_plain_pass_of_its_shape(monkeypatch):
    replayer, place, heights = graphs.Replayer(), torch.zeros(4), []
    monkeypatch.setattr(graphs, "capture", lambda function, _: heights.append("capture") or (list, function()))
    for rows in (4, 4, 4, 3, 2, 2, 1):
        replayer(lambda ids: heights.append(len(ids)) or ids + 1, place, torch.zeros(rows))
    assert heights == [4, 4, 4, 3, 2, "capture", 2]


class Reads(MLP):
    def forward(self, hidden):
        return super().forward(hidden) * (hidden.abs().max().item() > 0)


class Selects(MLP):
    def forward(self, hidden):
        return super().forward(hidden) + 0 * hidden[hidden > 0].sum()


class Counts(MLP):
    calls = 0

    def forward(self, hidden):
        self.calls += hidden.shape[1] == 1 and len(hidden) == 2
        return super().forward(hidden) * (1 + self.calls)


class Remembers(MLP):
    last = 0

    def forward(self, hidden):
        if hidden.shape[:2] == (2, 1):
            self.last = self.last + hidden
        return super().forward(hidden) + self.last


@pytest.mark.parametrize("mlp", [Reads, Selects, Counts, Remembers])
def test_a_part_that_needs_python_for_each_token_gets_it(replayed, mlp):
    assert replayed(lambda: decoder(seq_len=64, mlp=mlp), stops=(), prompts=PROMPTS[:2]) == []


def test_a_hook_sees_every_token(replayed):
    model, seen = decoder(seq_len=64), []
    model.head.register_forward_hook(lambda *_: seen.append(1))
    assert replayed(lambda: model, stops=()) == []
    assert len(seen) >= 2 * 30


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", MODELS)
def test_real_graphs_give_the_cpus_replies(monkeypatch, name):
    model, captured, capture = decoder(**{"seq_len": 200} | MODELS[name]), [], graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda *given: captured.append(given) or capture(*given))
    on_the_cpu = generate_texts(model, Numbers(stop_ids=(0,)), PROMPTS, max_tokens=150)
    assert generate_texts(model.cuda(), Numbers(stop_ids=(0,)), PROMPTS, max_tokens=150) == on_the_cpu
    assert captured
