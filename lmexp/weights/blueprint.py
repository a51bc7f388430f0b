"""A config's model on the meta device, and the weights that fill it: at a new start, a resume or a fork."""

import shlex
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from lmexp.adapters.lora import Adapted
from lmexp.adapters.peft_format import training_facts
from lmexp.config import Config
from lmexp.config.components import build_part
from lmexp.config.defaults import read_json_of
from lmexp.config.keys import start_of
from lmexp.config.kinship import forms_of
from lmexp.config.setup import meta_model
from lmexp.contracts import Tokenizer, Weights
from lmexp.errors import UserError
from lmexp.models import Decoder, LanguageModel, meta_parameters, starting_weights
from lmexp.objectives.parameters import lent_shapes
from lmexp.optim.groups import freeze
from lmexp.store import Checkpoint, RunFolder, find_run
from lmexp.weights.sources import Opener, Weight, check_unchanged


class Blueprint:
    """Of a model whose own weights train. `AdapterBlueprint` has all that differs with an adapter."""

    adapted: Adapted | None = None

    def __init__(self, config: Config, seq_len: int, tokenizer: Tokenizer) -> None:
        self.config, self.seq_len, self.tokenizer = config, seq_len, tokenizer
        self.quantize = config["quantize"] and build_part(config, "quantize")
        self.model = model = meta_model(config, seq_len)
        self.plain = model  # without the adapter
        if not model.pretrained_from:  # which has said how long its rows were
            model.trained_length = max(model.trained_length or 0, _inherited_length(config)) or None
        model.answers_prompts = "examples" in forms_of(config["data"]) or bool(getattr(tokenizer, "template", None))
        self._modify(model)
        freeze(model, config["train"]["freeze"])
        self.parameter_count = sum(weight.numel() for weight in model.parameters())
        self.saved_shapes = self.adapted.own_shapes if self.adapted else model.parameter_shapes()

    def _modify(self, model: LanguageModel) -> None:
        if self.quantize:
            with meta_parameters():
                self.quantize.apply(model)

    def fresh_model(self, config: Config | None = None) -> LanguageModel:
        """Another, in plain floats, in which the same parameters train. A strategy uses `model` up."""
        freeze(model := meta_model(config or self.config, self.seq_len), self.config["train"]["freeze"])
        return model

    def build_objective(self, model: LanguageModel | None = None) -> Any:
        config = decoder.config if isinstance(decoder := model or self.plain, Decoder) else None
        return build_part(self.config, "objective", tokenizer=self.tokenizer, config=config)

    @property
    def opener(self) -> Opener:
        build_model = partial(build_part, self.config, "model", seq_len=self.seq_len)
        return Opener(self.config, self.tokenizer, self.plain, build_model)

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """By their role, of the weights that its checkpoints depend on and do not hold."""
        return {}

    def initial_weights(self, trains_on: str | None = None) -> Weight:
        """From `init_from`, or pretrained, or drawn. Given a device's type, it refuses what would not learn there."""
        opener = self.opener
        weights = opener.merged(opener.open(self.config["init_from"], self.config["init_weights"]))
        initial = starting_weights(self.model, self.config["seed"], weights, opener.build_model)
        if weights and trains_on:
            self._check_added_tokens_train(weights)
        return initial

    def completed(self, saved: Weight) -> Weight:
        """All the weights, from those that a checkpoint holds."""
        return saved

    def check_resume(self, checkpoint: Checkpoint) -> None:
        """The config is the same, but edited code may have added, removed or resized a parameter."""
        saved, built = checkpoint.tensors.under("model/").shapes, self.saved_shapes | lent_shapes(self.model)
        changed = [name for name in saved | built if saved.get(name) != built.get(name)]
        if lines := [f"  {name}: {saved.get(name, 'absent')} -> {built.get(name, 'absent')}" for name in changed]:
            raise UserError(
                f"The model no longer has the weights of {checkpoint.path}. Go on with the code that trained it, or "
                "choose another run.dir:\n" + "\n".join(lines[:10])
            )

    def check_fork(self, checkpoint: Checkpoint, changed_keys: list[str]) -> None:
        source = shlex.quote(str(checkpoint.path))
        if any(key.startswith("adapter") and key != "adapter.dropout" for key in changed_keys):
            raise UserError(f"A fork keeps its parent's adapter: to add, merge or change one, use init_from={source}.")
        weights = self.opener.merged(self.opener.checkpoint(checkpoint))
        assert weights
        starting_weights(self.plain, self.config["seed"], weights)  # for its account of names and shapes that differ
        if weights.shapes != self.plain.parameter_shapes():
            raise UserError(f"A fork keeps its parent's shapes: to grow the vocabulary, use init_from={source}.")
        check_unchanged(checkpoint, lambda: self.fingerprints)

    def changes_from(self, folder: RunFolder) -> list[str]:
        """What makes its weights another experiment's than the folder's, though the configs agree."""
        return []

    def notes_on_start(self) -> list[str]:
        return []

    def notes_on_layout(self, packs_base: bool) -> list[str]:
        return []

    def _check_added_tokens_train(self, source: Weights) -> None:
        """A token is new if the weights lack its row, or if the data added it, perhaps in a row of padding."""
        for name, weight in self.model.named_parameters():
            if name in self.model.vocabulary_names() and not weight.requires_grad:
                known = min(source.shapes[name][0], build_part(self.config, "tokenizer").vocab_size)
                if added := [self.tokenizer.decode([id_]) for id_ in range(known, self.tokenizer.vocab_size)]:
                    raise UserError(
                        f"{name} is frozen, so the model could not learn the added tokens {', '.join(added[:5])}, "
                        f"nor to stop at one. {self._how_to_thaw(name)}, or use a template that adds no token."
                    )

    def _how_to_thaw(self, name: str) -> str:
        return "Leave it out of train.freeze and set model.freeze_embeddings=false"


def _inherited_length(config: Config) -> int:
    """The longest rows that the starting weights were trained on, if that is known."""
    if not (source := start_of(config)):
        return 0
    with suppress(UserError):  # a run that has checkpoints of its own does without its source
        if folder := find_run(source):
            length = folder.provenance.get("trained_length") or folder.config["data"].get("seq_len")
        else:
            length = read_json_of(source, "config.json").get("max_position_embeddings")
            length = length or training_facts(source).get("trained_length")
        return length if isinstance(length, int) else 0
    return 0
