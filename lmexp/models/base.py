"""What the layouts need from a model."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lmexp.contracts import Weights
from lmexp.errors import UserError
from lmexp.models.context import Context
from lmexp.models.logits import Logits, OwnLogits
from lmexp.models.meta import NORMS, PRODUCTS, constructor_constant, seeded
from lmexp.models.splitting import SplitPlan
from lmexp.models.tracing import traced_flops

INIT_STD = 0.02
OBJECTIVE = "objective."  # begins the names of an objective's parameters, which the model holds while it trains


class Factors(NamedTuple):
    """On a parameter's starting value and its rate, so that the rates which were tuned at one size hold at another."""

    start: float = 1.0
    rate: float = 1.0  # under AdamW
    muon_rate: float = 1.0


class Piece(NamedTuple):
    """A part of a model that can be built on its own."""

    prefix: str  # of its parameters' names
    build: Callable[[], Any]
    seed: int | None = None  # with which the model's own was built, and its buffers drawn

    def build_seeded(self) -> Any:
        with seeded(self.seed or 0):
            return self.build()


class LanguageModel(nn.Module):
    """A causal model that trains under every data-parallel layout.

    It is built with its parameters on the meta device; `initial_weight` fills them once they are sharded.
    """

    vocab_size: int
    context_length: int | None = None  # None where positions have no limit
    trained_length: int | None = None  # of the longest rows that it has seen
    answers_prompts = False  # False for a model of running text, whose rows began anywhere, so a prompt may be cut
    shares_prefixes = False  # whether one row's cache may begin many, with padding between it and their own tokens
    causal = True  # False where a token sees later ones, so that the objective has to hide its targets
    sampler: Callable[..., Sequence[int]] | None = None  # an objective's `sample`, in place of drawing token by token
    needs_positions = False  # even in rows of one document, to tell where the padding begins
    regroups_documents = False  # whether its blocks run once or more for packed rows, in shapes that follow the data
    gathers_with: Any = None  # set by a layout: the group of ranks that must all run a block as many times
    quantized = False  # set by a `quantize` mode
    # Who has the last word on a starting value: True the constructor, False `initial_weight`, None an override of it.
    keeps_initial_values: bool | None = None
    computes_as_configured = False  # whether a pass is known to run only what lmexp's own options describe
    pieces: Mapping[str, Piece] = MappingProxyType({})  # by parameter: how to build it without the whole model
    reports_values = False  # whether its blocks may have auxiliary losses
    # Given the model, opens the weights that it starts from instead of drawn ones.
    open_pretrained: Callable[[Any], Weights] | None = None
    resolved_config: Mapping[str, Any] = MappingProxyType({})  # what the constructor derived; frozen with the config
    pretrained_from: tuple[str, str | None] | None = None  # their hub name or folder, and revision

    def forward(
        self, inputs: Tensor, positions: Tensor | None = None, targets: Tensor | None = None, per_row: bool = False
    ) -> Tensor:
        """Logits; or, given targets, the summed fp32 loss (of each row if `per_row`, without gradients)."""
        raise NotImplementedError

    def chunked_logits(self, inputs: Tensor, context: Context) -> Logits:
        """What an objective is given. On an earlier stage of a pipeline, its features are the hidden states."""
        return OwnLogits(self, inputs, context.given_positions, context.targets, self.vocab_size)

    def block_modules(self) -> list[nn.Module]:
        """The repeated layers: the unit of sharding, recomputation and compilation."""
        raise NotImplementedError

    def block_order(self) -> list[int]:
        """Their indices, as a pass runs them."""
        return list(range(len(self.block_modules())))

    def initial_weight(self, name: str, generator: torch.Generator) -> Tensor:
        """A parameter's whole fp32 starting value, drawn from `generator` alone."""
        owner, _, leaf = name.rpartition(".")
        shape = self.get_parameter(name).shape
        if leaf == "bias":
            return torch.zeros(shape)
        if not self.is_norm_or_bias(name):
            return torch.empty(shape).normal_(std=INIT_STD, generator=generator)
        if (constant := constructor_constant(self.get_submodule(owner), leaf)) is not None:
            return torch.full(shape, float(constant))
        if leaf != "weight":
            raise UserError(
                f"No rule draws {name}: build it from a constant, as with torch.ones, "
                f"or override initial_weight in {type(self).__name__}."
            )
        return torch.ones(shape)

    def transfer_factors(self, name: str) -> Factors:
        """The optimizer takes the rates. `start` is for `initial_weight` to apply."""
        return Factors()

    def is_norm_or_bias(self, name: str) -> bool:
        """Whether a parameter scales or shifts features one by one. Weight decay and Muon leave those out.

        Vectors do. So does a gain for each head, which is known by being built as ones, and the shift beside it.
        """
        path, _, leaf = name.rpartition(".")
        owner, shape = self.get_submodule(path), self.get_parameter(name).shape
        if len(shape) < 2 or isinstance(owner, NORMS):
            return True
        if isinstance(owner, PRODUCTS) or constructor_constant(owner, leaf) is None:
            return False
        siblings = owner.named_parameters(recurse=False)
        return any(each.shape == shape and constructor_constant(owner, key) == 1 for key, each in siblings)

    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of its own parameters, without an objective's."""
        return {name: tuple(each.shape) for name, each in self.named_parameters() if not name.startswith(OBJECTIVE)}

    def vocabulary_names(self) -> set[str]:
        """The parameters that have a row per token, and so may grow when tokens are added."""
        return set()

    @property
    def kv_cache_length(self) -> float:
        """Up to how many tokens `chunked_logits` can use the context's KV cache."""
        return 0

    def real_tokens(self, hidden: Tensor, real: Tensor) -> Tensor:
        """Of the running block's output, `[tokens, width]` without padding. `real` is shaped like the model's input."""
        return hidden[real.to(hidden.device)] if hidden.shape[:2] == real.shape else hidden.flatten(0, -2)

    def flops_per_token(self, seq_len: int) -> float:
        """Of a forward and backward pass over rows of `seq_len`, measured from a traced pass."""
        return traced_flops(self, seq_len)

    def block_windows(self) -> Sequence[int | None]:
        """The most keys that a query sees in each block, where that is known. A short traced row cannot show it."""
        return ()

    def canonical_names(self) -> dict[str, str]:
        """The name under which each parameter is stored: its own, or for a tied weight the first one."""
        first: dict[nn.Parameter, str] = {}
        named = self.named_parameters(remove_duplicate=False)
        return {name: first.setdefault(parameter, name) for name, parameter in named}


class StagedModel(LanguageModel):
    """A model of ordered pieces, which a pipeline can also cut into stages.

    The pieces are called as `embedding(input_ids, positions)`, `block(hidden, positions)` and
    `head(hidden, targets, per_row)`. Hidden states are `[rows, length, width]`.
    """

    not_called: tuple[str, ...] = ("block_context",)  # a stored run's code may have them, and would change in silence
    # From the count of ranks, how to split any of the blocks. Without it, each block's parts are asked.
    tensor_parallel_plan: Callable[[int], SplitPlan] | None = None

    def __init__(self, embedding: nn.Module, blocks: list[nn.Module], head: nn.Module, width: int) -> None:
        super().__init__()
        if unused := [name for name in self.not_called if hasattr(self, name)]:
            raise UserError(
                f"Nothing calls {type(self).__name__}.{unused[0]}: move it into __init__ or the pass itself."
            )
        self.embedding: nn.Module | None = embedding
        # Keyed by index, so that a stage's parameters keep the names they have in the whole model.
        self.blocks = nn.ModuleDict({str(index): block for index, block in enumerate(blocks)})
        self.head: nn.Module | None = head
        self.width = width

    def forward(
        self, inputs: Tensor, positions: Tensor | None = None, targets: Tensor | None = None, per_row: bool = False
    ) -> Tensor:
        hidden = inputs if self.embedding is None else self.embedding(inputs, positions)
        for block in self.blocks.values():
            hidden = block(hidden, positions)
        return hidden if self.head is None else self.head(hidden, targets, per_row)

    def block_modules(self) -> list[nn.Module]:
        return list(self.blocks.values())

    def keep_stage(self, blocks: range, first: bool, last: bool) -> None:
        """Drop the pieces that belong to other stages."""
        self.blocks = nn.ModuleDict({str(index): self.blocks[str(index)] for index in blocks})
        if not first:
            self.embedding = None
        if not last:
            self.head = None
            self._modules.pop(OBJECTIVE[:-1], None)
