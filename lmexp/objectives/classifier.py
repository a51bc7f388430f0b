"""A reward model as transformers holds it: write one, and grade replies with one."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from lmexp.console import no_logged_warnings

if TYPE_CHECKING:
    from torch import Tensor


def make_classifier(folder: Path, score: Tensor, is_chat: bool) -> str:
    """Of the language model that is exported there. Returns its class."""
    from transformers import AutoTokenizer

    model, tokenizer = _load(str(folder), num_labels=1)[0], AutoTokenizer.from_pretrained(folder)
    model.score.weight.data.copy_(score)
    # transformers scores the last token that is no padding, so padding must not be what ends a reply.
    ends = model.config.eos_token_id if isinstance(model.config.eos_token_id, list) else [model.config.eos_token_id]
    model.config.pad_token_id = None if tokenizer.pad_token_id in ends else tokenizer.pad_token_id
    for file in [*folder.glob("model*.safetensors*"), *folder.glob("generation_config.json")]:
        file.unlink()
    with _quietly():  # this imports DeepSpeed, if it is installed
        model.save_pretrained(folder)
    if not is_chat:
        tokenizer.chat_template = None
        (folder / "chat_template.jinja").unlink(missing_ok=True)
        tokenizer.save_pretrained(folder)
    return type(model).__name__


class Classifier:
    """The score of a sequence classifier, which sees a reply under its own chat template, if it has one."""

    def __init__(self, model: str) -> None:
        import torch
        from transformers import AutoTokenizer

        fix = "Give what `lmexp export` writes of a run with objective=reward_model, or such a model from the hub."
        try:
            self.model, lacking = _load(name := str(Path(model).expanduser()))
            self.tokenizer = AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            raise ValueError(f"{model} does not load: {str(error).splitlines()[0]} {fix}") from None
        if lacking or self.model.config.num_labels != 1:
            raise ValueError(f"{model} has no trained layer that gives one score. {fix}")
        checksum = xxhash.xxh3_64(
            json.dumps([self.tokenizer.chat_template, self.tokenizer.get_vocab()], sort_keys=True).encode()
        )
        for weight in self.model.parameters():
            checksum.update(weight.data.contiguous().flatten().view(torch.uint8).numpy().data)
        self.grading_version = checksum.intdigest()  # so that no run resumes under another model of the same name

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        import torch

        self.model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
        ids = (
            torch.tensor([self._ids(*each)], device=self.model.device)
            for each in zip(prompts, completions, strict=True)
        )
        with torch.no_grad():  # one at a time, since such a model may have no token for padding
            return [self.model(each, use_cache=False).logits.item() for each in ids]

    def _ids(self, prompt: Any, reply: Any) -> list[int]:
        if self.tokenizer.chat_template:
            if isinstance(prompt, str):
                prompt, reply = [{"role": "user", "content": prompt}], [{"role": "assistant", "content": reply}]
            ids = self.tokenizer.apply_chat_template([*prompt, *reply], return_dict=True)["input_ids"]
        elif isinstance(prompt, str):
            ids = self.tokenizer(prompt + reply + (self.tokenizer.eos_token or ""))["input_ids"]
        else:
            raise ValueError("The prompt is messages, and the reward model has no chat template.")
        if len(ids) > getattr(self.model.config, "max_position_embeddings", len(ids)):
            raise ValueError(f"{len(ids)} tokens are more than the reward model takes.")
        return ids


@contextmanager
def _quietly() -> Iterator[None]:
    from transformers.utils.logging import set_tqdm_hook

    before = set_tqdm_hook(lambda bar, arguments, options: bar(*arguments, **options | {"disable": True}))
    try:
        with no_logged_warnings():
            yield
    finally:
        set_tqdm_hook(before)


def _load(name: str, **options: Any) -> tuple[Any, set[str]]:
    """Also the weights that the files lack."""
    from transformers import AutoModelForSequenceClassification

    with _quietly():
        model, found = AutoModelForSequenceClassification.from_pretrained(name, output_loading_info=True, **options)
    return model.eval(), set(found["missing_keys"])
