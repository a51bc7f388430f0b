"""Small hub models and data to tune on, and what it means to agree with peft, with TRL or with one process."""

import json
import random

import pytest
import torch
from torch.nn import functional

from lmexp.data import Bytes
from tests.experiments import WORDS
from tests.harness import read_checkpoint, read_metrics
from tests.models.helpers import transformers_model

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def saved_model(folder, kind="llama", **options):
    """A small model as the hub has them, with a tokenizer of bytes and a chat template."""
    tokenizer = Bytes().extended(TEMPLATE, ["<|im_start|>", "<|im_end|>"])
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.separator_id, "max_position_embeddings": 512}
    model = transformers_model(kind, folder, **ends | options)
    tokenizer.save(folder)
    return model


def pairs(count=24, seed=0):
    draw = random.Random(seed)

    def words(most):
        return " ".join(draw.choices(WORDS, k=draw.randint(1, most)))

    return [{"prompt": words(2), "chosen": f" yes {words(2)}", "rejected": f" no {words(3)}"} for _ in range(count)]


def labelled(count):
    """Three in four are desirable, so that replies gain after any prompt, and KTO's KL estimate is above 0."""
    sides = ["chosen" if number % 4 else "rejected" for number in range(count)]
    return [
        {"prompt": each["prompt"], "completion": each[side], "label": side == "chosen"}
        for each, side in zip(pairs(count), sides, strict=True)
    ]


def stock(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def with_peft(base, folder, **options):
    from peft import PeftModel

    return PeftModel.from_pretrained(stock(base), folder, **options)


def made_by_peft(base, folder, model=None, **options):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    model = get_peft_model(
        model or stock(base), LoraConfig(r=4, lora_alpha=6, **{"init_lora_weights": False} | options)
    )
    model.save_pretrained(folder)
    return model.eval()


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-5 * theirs.abs().max().item(), rtol=0)


def assert_same_update(ours, theirs, start, tolerance=1e-5):
    """Within the tolerance for each weight, and within a thousandth of how far the step moved it."""
    ours, theirs, start = (dict(each.named_parameters()) for each in (ours, theirs, start))
    for name, weight in theirs.items():
        assert (ours[name] - weight).abs().max() < tolerance, name
        assert ours[name].dist(weight) < 1e-3 * weight.dist(start[name]), name


def one_step_options(folder, **options):
    """TRL's settings for the step that `hub` takes."""
    plain = {"use_cpu": True, "bf16": False, "max_grad_norm": 0, "gradient_checkpointing": False, "report_to": []}
    step = {"optim": "sgd", "learning_rate": 0.05, "lr_scheduler_type": "constant", "max_steps": 1, "logging_steps": 1}
    return {"output_dir": str(folder / "trl"), "save_strategy": "no", "disable_tqdm": True} | plain | step | options


def as_messages(pair):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {key: [{"role": role, "content": pair[key].strip()}] for key, role in roles.items()}


def reworded(records):
    return [each | {"prompt": "So " + each["prompt"]} for each in records]


def reply_log_probability(model, tokenizer, prompt, reply):
    ids = torch.tensor([*tokenizer.encode([prompt + reply])[0], tokenizer.separator_id])
    return -functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")[len(prompt) - 1 :]


def assert_same_curve(run, reference):
    for ours, theirs in zip(read_metrics(run), read_metrics(reference), strict=True):
        assert ours.keys() == theirs.keys()
        for key in theirs.keys() - {"sync/bytes"}:
            if isinstance(theirs[key], str):
                assert ours[key] == theirs[key]
            elif not (key == "rewards/accuracies" and ours["step"] == 1):  # where every pair is a tie
                assert ours[key] == pytest.approx(theirs[key], rel=2e-5, abs=1e-5), (ours["step"], key)
    ours, theirs = read_checkpoint(run), read_checkpoint(reference)
    assert ours.keys() == theirs.keys()
    for name, weight in theirs.items():
        assert ours[name].dist(weight) <= 1e-5 * max(weight.norm(), 0.1), name
