"""Any other causal model of transformers, run by its own code."""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from lmexp.errors import UserError
from lmexp.models.base import LanguageModel
from lmexp.models.cache import Cache
from lmexp.models.context import Context
from lmexp.models.experts import assignments_of, load_of
from lmexp.models.hub.configs import load_modeling_code
from lmexp.models.hub.dynamic_rope import scale_by_document, unscaled_length
from lmexp.models.logits import Logits
from lmexp.models.meta import forget_writes
from lmexp.models.reports import attach

# The model types that a test shows to keep packed documents apart by position. Others get a row per document.
ISOLATES_BY_POSITION = {
    *("cohere", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral"),
    *("olmo", "olmo2", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "stablelm", "starcoder2"),
}
PADDING = -1  # among the places of tokens


class HFCausalLM(LanguageModel):
    balance_weight = 0.0  # of a mixture of experts that `reports_values`
    places: Tensor | None = None  # in the flattened batch, of the tokens that transformers is running by document

    def __init__(self, config: Any, trust_remote_code: bool = False) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        if type(self).forward is not HFCausalLM.forward:
            raise UserError(f"Training would not call {type(self).__name__}.forward: override chunked_logits instead.")
        _check_causal(config)
        load_modeling_code()
        text = config.get_text_config()
        self.given_config = text.to_dict()  # some constructors change it
        self.transformer = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, trust_remote_code=trust_remote_code
        )
        self.trust_remote_code = trust_remote_code
        self.vocab_size = text.vocab_size
        self.trained_length = getattr(text, "max_position_embeddings", None)
        self.context_length = None if hasattr(text, "rope_parameters") else self.trained_length
        self.packs = text.model_type in ISOLATES_BY_POSITION and not self.transformer.is_custom_code()
        self.regroups_documents = not self.packs
        self.unscaled_length = unscaled_length(text)
        self.needs_positions = bool(self.unscaled_length) and scale_by_document(self.transformer)
        self.constants = self._freeze_stored_buffers()
        forget_writes(self)

    def _freeze_stored_buffers(self) -> dict[str, Tensor]:
        """Checkpoints hold only parameters, so a buffer that was learned becomes a frozen one."""
        stored = self.state_dict()
        buffers = {name: value for name, value in self.named_buffers() if name in stored}
        buffers = {name: value for name, value in buffers.items() if value.is_floating_point()}
        for name, value in buffers.items():
            self._replace(name, nn.Parameter(value, requires_grad=False))
        return buffers

    def _replace(self, name: str, parameter: nn.Parameter) -> None:
        owner, _, leaf = name.rpartition(".")
        setattr(self.get_submodule(owner), leaf, parameter)

    def forward(
        self, inputs: Tensor, positions: Tensor | None = None, targets: Tensor | None = None, per_row: bool = False
    ) -> Tensor:
        logits = self.chunked_logits(inputs, Context(inputs, positions, targets))
        return logits.features if targets is None else logits.loss(per_row)

    def chunked_logits(self, inputs: Tensor, context: Context) -> Logits:
        """transformers makes all logits at once, so they stand for the features."""
        positions, cache = context.given_positions, context.cache
        logits = self._last_logits(inputs, positions, cache) if cache else self._all_logits(inputs, positions, context)
        return Logits(logits, nn.Identity(), context.targets, self.vocab_size)

    def _all_logits(self, inputs: Tensor, positions: Tensor | None, context: Context) -> Tensor:
        if self.unscaled_length and not self.needs_positions and inputs.size(1) > self.unscaled_length:
            raise UserError(
                f"Beyond {self.unscaled_length} tokens this model's code scales RoPE by the batch's length, so padding "
                f"would change the loss. Keep data.seq_len and each eval's window at {self.unscaled_length} or less"
                + (", or set model.trust_remote_code=false." if self.trust_remote_code else ".")
            )
        balances = self.reports_values and context.loss_scale is not None
        if positions is None or self.packs:
            given = {} if positions is None else {"position_ids": positions}
            result, *routers = self._outputs(inputs, balances, **given)
        else:
            result, *routers = self._outputs_by_document(inputs, positions, balances)
        if not balances:
            return result
        losses = [self._balance_loss(each, context) for each in routers]
        return attach(result, [("balance", self.balance_weight * torch.stack(losses).mean(dim=0))], context)

    def _balance_loss(self, router_logits: Tensor, context: Context) -> Tensor:
        """As the built-in mixture's. transformers' own loss takes the load from the micro-batch, with its padding."""
        probabilities = router_logits.float().softmax(dim=-1)
        assigned = assignments_of(probabilities, probabilities.topk(self.top_k, dim=-1).indices)
        return (load_of(context.row_sums(assigned)) * probabilities).sum(dim=-1)

    def balance_by_row(self, weight: float | None) -> bool:
        """Whether it can. A family without a coefficient was balanced otherwise, as by a bias, or not at all."""
        text = self.transformer.config.get_text_config()
        coefficient = getattr(text, "router_aux_loss_coef", getattr(text, "aux_loss_coef", None))
        if weight is None and coefficient:
            weight = coefficient * self.top_k
        if weight is not None and self.gives_router_logits:
            self.balance_weight, self.reports_values = weight, True
        return self.reports_values

    @property
    def gives_router_logits(self) -> bool:
        recorded = (getattr(each, "can_record_outputs", {}) for each in self.modules())
        return any("router_logits" in each for each in recorded)

    def _outputs(self, ids: Tensor, balances: bool, **given: Tensor) -> list[Tensor]:
        """The logits, and then each router's, as `[rows, length, n]`."""
        # With a cache, transformers would ignore the document boundaries.
        options = {"use_cache": False} | ({"output_router_logits": True} if balances else {})
        output = self.transformer(input_ids=ids, **given, **options)
        return [output.logits, *(each.reshape(*ids.shape, -1) for each in (output.router_logits if balances else ()))]

    def _outputs_by_document(self, inputs: Tensor, positions: Tensor, balances: bool) -> list[Tensor]:
        """Each document gets a padded row of its own, which isolates it in any causal model."""
        batches = list(_places_by_length(positions.cpu()))
        calls = torch.tensor(len(batches))
        if self.gathers_with:
            dist.all_reduce(calls, dist.ReduceOp.MAX, self.gathers_with)
        batches += [torch.full((1, 2), PADDING)] * (int(calls) - len(batches))
        ids, wholes = functional.pad(inputs.flatten(), (0, 1)), list[Tensor]()  # padding has a spare place at the end
        try:
            for places in batches:
                self.places = places = places.to(inputs.device, non_blocking=True)
                # Padding, at position 0, adds nothing to a document's length.
                given = {"position_ids": (places - places[:, :1]).clamp(min=0)} if self.needs_positions else {}
                outputs = self._outputs(ids[places], balances, **given)
                wholes = wholes or [each.new_zeros(len(ids), each.size(2)) for each in outputs]
                for whole in wholes:
                    whole[places] = outputs.pop(0)
        finally:
            self.places = None
        return [whole[:-1].unflatten(0, inputs.shape) for whole in wholes]

    def real_tokens(self, hidden: Tensor, real: Tensor) -> Tensor:
        if self.places is not None:
            real = functional.pad(real.flatten(), (0, 1))[self.places.cpu()]
        return super().real_tokens(hidden, real)

    @property
    def kv_cache_length(self) -> float:
        """The others' caches take too many forms. Beyond the unscaled length, RoPE would rotate the keys anew."""
        return (self.unscaled_length or math.inf) if self.packs else 0

    def _last_logits(self, inputs: Tensor, positions: Tensor | None, cache: Cache) -> Tensor:
        known = {"attention_mask": cache.real.long(), "position_ids": positions, "cache": cache.of_transformers}
        output = self.transformer(input_ids=inputs, use_cache=True, logits_to_keep=1, **known)
        cache.of_transformers = output.cache
        return output.logits

    def block_modules(self) -> list[nn.Module]:
        lists = [module for module in self.modules() if isinstance(module, nn.ModuleList)]
        largest = max(lists, key=lambda blocks: sum(weight.numel() for weight in blocks.parameters()), default=())
        return list(largest) or [self.transformer]

    def initial_weight(self, name: str, generator: torch.Generator) -> Tensor:
        """By the model's own rules, run on the modules that hold it while it alone has memory."""
        if name in self.constants:
            return self.constants[name].float()
        placeholder = self.get_parameter(name)
        weight = nn.Parameter(torch.full(placeholder.shape, torch.nan))
        self._replace(name, weight)
        path = name.split(".")
        holders = [self.get_submodule(".".join(path[:depth])) for depth in range(1, len(path))]
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.set_state(generator.get_state())
            for depth in reversed(range(len(holders))):
                models = [holder for holder in holders[: depth + 1] if hasattr(holder, "_init_weights")]
                models[-1]._init_weights(holders[depth])  # type: ignore[operator]
        self._replace(name, placeholder)
        return super().initial_weight(name, generator) if weight.isnan().any() else weight.detach()

    def vocabulary_names(self) -> set[str]:
        layers = self.transformer.get_input_embeddings(), self.transformer.get_output_embeddings()
        weights = {weight for layer in layers if layer is not None for weight in layer.parameters()}
        return {name for name, weight in self.named_parameters(remove_duplicate=False) if weight in weights}

    @property
    def experts(self) -> int:
        """Of each mixture; 1 in a dense model, whose config may still have a count."""
        if not any(re.search("expert|router|moe", name) for name, _ in self.named_parameters()):
            return 1
        return self._count("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts") or 1

    @property
    def top_k(self) -> int:
        return self._count("num_experts_per_tok", "moe_top_k", "moe_topk", "top_k_experts") or self.experts

    def _count(self, *keys: str) -> int | None:
        text = self.transformer.config.get_text_config()
        counts = (getattr(node, key, None) for node in (text, getattr(text, "ffn_config", None)) for key in keys)
        return next((count for count in counts if isinstance(count, int) and count), None)

    def block_windows(self) -> list[int | None]:
        text = self.transformer.config.get_text_config()
        kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * len(self.block_modules())
        return [getattr(text, "sliding_window", None) if kind == "sliding_attention" else None for kind in kinds]


def _places_by_length(positions: Tensor) -> Iterator[Tensor]:
    """A few batches `[documents, longest]` of places, which together are at most twice the size of `positions`."""
    starts = positions == 0
    starts[:, 0] = True
    firsts, room = starts.flatten().nonzero()[:, 0], 2 * positions.numel()
    lengths = firsts.diff(append=torch.tensor([positions.numel()]))
    while len(lengths):
        longest = int(lengths.max())
        taken = lengths > (0 if len(lengths) * longest <= room else longest / 2)
        offsets = torch.arange(longest)
        places = (firsts[taken, None] + offsets).where(offsets < lengths[taken, None], PADDING)
        firsts, lengths, room = firsts[~taken], lengths[~taken], room - places.numel()
        yield places


def _check_causal(config: Any) -> None:
    """An encoder would read the answer from the next position, and its loss would fall to nothing."""
    from transformers.models.auto import modeling_auto

    kind, text = config.model_type, config.get_text_config()
    known = kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    encoder = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(text, "is_decoder", False)
    two_way = getattr(text, "use_bidirectional_attention", False) in (True, "all") or kind == "xlnet"
    if not (known or "AutoModelForCausalLM" in getattr(config, "auto_map", ())):
        raise UserError(f"model.name is a {kind} model, which transformers cannot run as a causal language model.")
    if encoder or two_way or not getattr(text, "is_causal", True):
        raise UserError(f"model.name is a {kind} model that sees later tokens: choose a causal language model.")
