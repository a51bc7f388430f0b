"""The experiment of `ideas.py` with every option at once, as one plain torch script. It imports nothing of lmexp."""

import torch
from torch.nn import functional

LAYERS, HEAD_SIZE, RATE, CLIP_NORM, DECAY, EMA_DECAY = 3, 8, 0.1, 0.3, 0.1, 0.75
FROZEN = ("blocks.1.attention.q.weight", "blocks.1.attention.k.weight", "blocks.0.mlp.second.weight")
SKIPPED_STEP = 4


def rotate(heads, positions):
    angle = positions[:, None, :, None] * 10000.0 ** (-torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    first, second = heads.chunk(2, -1)
    return torch.cat([first * angle.cos() - second * angle.sin(), second * angle.cos() + first * angle.sin()], -1)


def forward(weights, ids, positions):
    """Logits, the values of each position, and each block's output and attention logits."""
    documents = (positions == 0).cumsum(1)
    visible = (documents[:, :, None] == documents[:, None, :]).tril()[:, None]
    hidden, values, inside = weights["embedding.tokens.weight"][ids], {"sparsity": 0, "peak": 0, "size": 0}, []

    def norm(name, inputs):
        return weights[f"{name}.weight"] * torch.tanh(weights[f"{name}.alpha"] * inputs)

    def linear(name, inputs):
        return functional.linear(inputs, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    for layer in range(LAYERS):
        block = f"blocks.{layer}"
        inputs = norm(f"{block}.attention_norm", hidden)
        q, k, v = (
            linear(f"{block}.attention.{n}", inputs).unflatten(2, (-1, HEAD_SIZE)).transpose(1, 2) for n in "qkv"
        )
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        scores = (rotate(q, positions) @ rotate(k, positions).mT / HEAD_SIZE**0.5).masked_fill(~visible, -torch.inf)
        mixed = (scores.softmax(-1) @ v).transpose(1, 2).flatten(2) * linear(
            f"{block}.attention.gate", inputs
        ).sigmoid()
        hidden = hidden + linear(f"{block}.attention.out", mixed)
        inputs = norm(f"{block}.mlp_norm", hidden)
        if layer == 1:
            inner = functional.silu(linear(f"{block}.mlp.gate", inputs)) * linear(f"{block}.mlp.up", inputs)
            hidden = hidden + linear(f"{block}.mlp.down", inner)
        else:
            inner = linear(f"{block}.mlp.first", inputs).relu()
            hidden = hidden + weights[f"{block}.mlp.gain"] * linear(f"{block}.mlp.second", inner)
            values["sparsity"] += 0.5 * inner.mean(-1)
            values["peak"] += inner.amax(-1).detach()
        hidden = hidden * weights[f"{block}.scale"]
        values["size"] += 0.1 * hidden.square().mean(-1)
        inside.append((hidden, scores))
    return norm("head.norm", hidden) @ weights["embedding.tokens.weight"].T, values, inside


def settings_of(name, weight):
    """The rate and the decay."""
    if ".mlp." in name:
        return RATE / 2, 0.3
    return RATE * (2 if name.startswith("blocks.2.") else 1), DECAY if weight.ndim == 2 else 0.0


def train(initial, steps, validation):
    """Each step's record, the last weights and their average. A batch is ids, targets, positions and real tokens."""
    weights = {name: value.clone().requires_grad_(name not in FROZEN) for name, value in initial.items()}
    trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
    groups = [
        {"params": [w], **dict(zip(("lr", "weight_decay"), settings_of(n, w), strict=True))} for n, w in trained.items()
    ]
    optimizer, average, records = torch.optim.SGD(groups, momentum=0.9), dict(initial), []
    for step, (ids, targets, positions, real) in enumerate(steps, 1):
        logits, values, inside = forward(weights, ids, positions)
        counted = targets != -100
        values = {name: each[counted].mean() for name, each in values.items()}
        loss = functional.cross_entropy(logits.mT, targets, label_smoothing=0.1)
        optimizer.zero_grad()
        (loss + values["sparsity"] + values["size"]).backward()
        record = {"train/loss": loss, "train/right": (logits.argmax(-1) == targets)[counted].float().mean()}
        record |= {f"train/{name}": value for name, value in values.items()}
        record |= {f"grad_norm/{name}": weight.grad.norm() for name, weight in trained.items()}
        for layer, (hidden, scores) in enumerate(inside):
            record[f"activation_rms/blocks.{layer}"] = hidden[real].square().mean().sqrt()
            record[f"max_attention_logit/blocks.{layer}"] = scores.transpose(1, 2)[real].max()
        record["train/grad_norm"] = torch.nn.utils.clip_grad_norm_(trained.values(), CLIP_NORM)
        before = {name: weight.detach().clone() for name, weight in trained.items()}
        if step != SKIPPED_STEP:
            optimizer.step()
            average = {name: EMA_DECAY * average[name] + (1 - EMA_DECAY) * weights[name].detach() for name in average}
        for name, weight in trained.items():
            record |= {f"weight_norm/{name}": weight.norm(), f"least/{name}": weight.min()}
            record[f"update_ratio/{name}"] = (weight - before[name]).norm() / weight.norm()
            record[f"positive/{name}"] = (weight > 0).float().mean()
        for prefix, each in (("", weights), ("ema/", average)):
            logits = forward(each, validation[0], validation[2])[0]
            record[f"{prefix}val/loss"] = functional.cross_entropy(logits.mT, validation[1])
        records.append({name: value.item() for name, value in record.items()})
    return records, {name: weight.detach() for name, weight in weights.items()}, average
