"""Muon for the matrices inside blocks, with AdamW for every other parameter."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from pydantic import ConfigDict, Field, with_config
from torch import Tensor, nn
from torch.optim.adamw import adamw
from typing_extensions import TypedDict

from lmexp.contracts import DeclaresMatrices
from lmexp.optim.all_to_all import Round, plan_rounds
from lmexp.optim.standard import Betas, Momentum, Parameters, Rate, has_fused_kernels
from lmexp.shards import local

# Of each Newton-Schulz round's quintic. The last ones serve for any further rounds.
COEFFICIENTS = {
    "jordan": [(3.4445, -4.7750, 2.0315)],
    "polar_express": [  # arXiv 2505.16932, with its margin of 1% against rounding
        (8.205160, -22.901935, 16.460725),
        (4.066395, -2.861154, 0.518400),
        (3.909595, -2.823352, 0.525037),
        (3.285564, -2.415302, 0.485294),
        (2.277873, -1.619822, 0.398481),
        (1.872576, -1.230704, 0.358516),
        (1.856437, -1.213239, 0.356800),
        (1.875, -1.25, 0.375),
    ],
}
BATCH_ELEMENTS = 2**23  # of the matrices that are iterated together
MOST_GRAPHS = 64  # of a compiled function: one for each round, or for each shape of a stack


class WeightLayout(NamedTuple):
    """How a weight holds its `[outputs, inputs]` matrices."""

    transposed: bool = False
    parts: tuple[int, ...] = (1,)  # the relative heights of matrices fused along the outputs
    repeats: int = 1  # how often that pattern recurs: once a head, where q, k and v are interleaved

    def split(self, weight: Tensor) -> tuple[Tensor, ...]:
        """A `[repeats, rows, inputs]` view of each matrix."""
        stacked = (weight.T if self.transposed else weight).unflatten(0, (self.repeats, -1))
        unit = stacked.size(1) // sum(self.parts)
        return stacked.split([part * unit for part in self.parts], dim=1)


def weight_layout(model: nn.Module, path: str) -> WeightLayout | None:
    """The layout of the layer at `path`. transformers marks fused layers by their names alone."""
    layer: Any = model.get_submodule(path)
    if isinstance(layer, DeclaresMatrices) and isinstance(layer.matrices, int):
        return WeightLayout(parts=(1,) * layer.matrices) if layer.matrices else None
    transposed = hasattr(layer, "nf")  # the outputs of transformers' Conv1D, and of its copies in remote code
    name = path.rpartition(".")[2]
    if name == "gate_up_proj":
        return WeightLayout(transposed, (1, 1))
    if name not in ("c_attn", "qkv_proj", "Wqkv", "query_key_value"):
        return WeightLayout(transposed)
    configs: Any = (getattr(module, "config", None) for module in model.modules())
    if (config := next((each for each in configs if hasattr(each, "num_attention_heads")), None)) is None:
        return WeightLayout(transposed)
    heads = config.num_attention_heads
    head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
    outputs = layer.weight.shape[transposed]
    kv_heads = (outputs // head_width - heads) // 2
    if kv_heads < 1 or heads % kv_heads or outputs != (heads + 2 * kv_heads) * head_width:
        return WeightLayout(transposed)
    interleaved = name == "query_key_value" or (name == "c_attn" and not transposed)
    return WeightLayout(transposed, (heads // kv_heads, 1, 1), kv_heads if interleaved else 1)


@with_config(ConfigDict(extra="forbid"))
class AdamWOptions(TypedDict, total=False):
    lr: Rate
    betas: Betas
    eps: Rate
    weight_decay: Rate


ADAMW_DEFAULTS: AdamWOptions = {"lr": 3e-3, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.0}


def newton_schulz(x: Tensor, iterations: int, coefficients: str = "jordan") -> Tensor:
    """Newton-Schulz on a stack of matrices no taller than wide: singular values end up roughly 1."""
    rounds = COEFFICIENTS[coefficients]
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_min(1e-12)
    for a, b, c in (rounds + rounds[-1:] * iterations)[:iterations]:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _with_momentum(
    gradients: list[Tensor], averages: list[Tensor], momenta: Any, nesterov: bool, dtype: torch.dtype
) -> list[Tensor]:
    return [
        gradient.lerp(average.lerp_(gradient, 1 - momentum), momentum if nesterov else 1.0).to(dtype)
        for gradient, average, momentum in zip(gradients, averages, momenta, strict=True)
    ]


def _orthogonal(stack: Tensor, iterations: int, coefficients: str, squares: Tensor | None, beta: Any) -> Tensor:
    _, rows, columns = stack.shape
    if rows > columns:
        stack = newton_schulz(stack.mT, iterations, coefficients).mT * (rows / columns) ** 0.5
    else:
        stack = newton_schulz(stack, iterations, coefficients)
    if squares is None:
        return stack
    # NorMuon (arXiv 2510.05491): divide each neuron's update by its recent size, and restore the matrix's norm.
    now = stack.float().square().mean(dim=2)
    scale = squares.lerp_(now, 1 - beta).clamp_min(1e-20).rsqrt()
    gain = (now.sum(dim=1) / (now * scale.square()).sum(dim=1).clamp_min(1e-20)).sqrt()
    return stack.mul_((scale * gain[:, None])[..., None])


def _descend(weights: list[Tensor], updates: list[Tensor], rates: Any, decays: Any, cautious: bool) -> None:
    """Cautious decay acts only where the update also moves the weight towards zero."""
    for weight, update, rate, decay in zip(weights, updates, rates, decays, strict=True):
        if isinstance(rate, Tensor):  # compiled, and so without temporaries
            exact = weight.float()
            weight.copy_(exact - exact * decay * (exact * update > 0 if cautious else 1) - update.float() * rate)
            continue
        if decay and cautious:
            weight.addcmul_(weight, weight * update > 0, value=-decay)
        elif decay:
            weight.mul_(1 - decay)
        weight.add_(update, alpha=-rate)


def _unstack(stack: Tensor, parts: tuple[Tensor, ...]) -> None:
    torch._foreach_copy_(parts, [each.reshape(part.shape) for each, part in zip(stack, parts, strict=True)])


def _to_host(tensors: dict[int, Tensor]) -> dict[int, Tensor]:
    """In one copy, since each waits for the device."""
    flat = torch.cat([tensor.flatten() for tensor in tensors.values()]).cpu()
    parts = flat.split([tensor.numel() for tensor in tensors.values()])
    return {index: part.view(tensor.shape) for (index, tensor), part in zip(tensors.items(), parts, strict=True)}


class Muon(torch.optim.Optimizer):
    """A group whose `matrices` is None goes to AdamW, as `named_groups` marks them."""

    elementwise = False
    takes_shards = True

    def __init__(
        self,
        params: Parameters,
        lr: Rate = 0.02,
        momentum: Momentum = 0.95,
        weight_decay: Rate = 0.0,
        nesterov: bool = True,
        iterations: Annotated[int, Field(gt=0, le=1000)] = 5,
        adamw: AdamWOptions = ADAMW_DEFAULTS,
        compute_dtype: torch.dtype = torch.float32,
        coefficients: Literal["jordan", "polar_express"] = "jordan",
        neuron_beta: Momentum | None = None,
        cautious_decay: bool = False,
    ) -> None:
        self.adamw_options = ADAMW_DEFAULTS | adamw
        self.nesterov, self.iterations, self.coefficients = nesterov, iterations, coefficients
        self.neuron_beta, self.cautious_decay = neuron_beta, cautious_decay
        # bf16 would turn the rounding differences between layouts into visibly different updates.
        self.dtype = torch.float32 if compute_dtype == torch.float32 else torch.bfloat16
        self.ranks: dist.ProcessGroup | None = None
        self.accelerator: torch.device | None = None
        self.compiled: dict[Callable, Callable] = {}
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "matrices": WeightLayout()}
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if param_group.get("matrices", WeightLayout()) is None:
            param_group = {**self.adamw_options, **param_group}
        # Unwrapped, since torch's wrapper imports the compiler, which adds a second to every start.
        inspect.unwrap(torch.optim.Optimizer.add_param_group)(self, param_group)
        vars(self).pop("_rounds", None)
        if param_group["matrices"] and any(parameter.ndim != 2 for parameter in param_group["params"]):
            raise ValueError("Muon takes only matrices: make it with build_optimizer, which gives AdamW the rest.")

    def share_work(self, group: dist.ProcessGroup) -> None:
        """Divide the matrices among these ranks, each of which holds a part or a copy of all of them."""
        self.ranks = group

    def orthogonalise_on(self, device: torch.device) -> None:
        """For weights that rest in host memory: their updates visit `device`, and travel between ranks there."""
        self.accelerator = device

    def compile_with(self, backend: str) -> None:
        """A round's matrices go through one graph, since a call for each would cost more than its kernels."""
        with_limit = torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS)
        functions: list[Callable] = [_with_momentum, _orthogonal, _descend]
        self.compiled = {each: with_limit(torch.compile(each, backend=backend, dynamic=False)) for each in functions}

    @property
    def bytes_per_step(self) -> int:
        """What this rank sends to share the work. Its first use is a collective."""
        return sum(round_.elements_sent for round_ in self._rounds) * self.dtype.itemsize

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            if group["matrices"] is None:
                self._step_adamw(group)
        matrices = self._matrices()
        for round_ in self._rounds:
            updates = self._directions({index: matrices[index] for index in round_.indices})
            if self.accelerator:
                updates = {index: update.to(self.accelerator, non_blocking=True) for index, update in updates.items()}
            round_.transform(updates, self._orthogonalise)
            self._move(matrices, _to_host(updates) if self.accelerator else updates)
            if self.neuron_beta is not None and self.ranks:
                self._share_neuron_squares(round_)
        return loss

    def _numbers(self, values: list[float], like: Tensor) -> Any:
        """A plain number would be a constant of the graph, which a schedule would then compile anew."""
        if not self.compiled:
            return values
        return torch.tensor(values, dtype=torch.float32).to(like.device, non_blocking=True)

    def _move(self, matrices: list[tuple[Tensor, dict[str, Any]]], updates: dict[int, Tensor]) -> None:
        if used := [index for index in updates if matrices[index][0].grad is not None]:
            weights, groups = [local(matrices[index][0]) for index in used], [matrices[index][1] for index in used]
            rates = self._numbers([group["lr"] for group in groups], weights[0])
            decays = self._numbers([group["lr"] * group["weight_decay"] for group in groups], weights[0])
            descend = self.compiled.get(_descend, _descend)
            descend(weights, [updates[index] for index in used], rates, decays, self.cautious_decay)

    def _matrices(self) -> list[tuple[Tensor, dict[str, Any]]]:
        return [(matrix, group) for group in self.param_groups if group["matrices"] for matrix in group["params"]]

    @cached_property
    def _rounds(self) -> list[Round]:
        return plan_rounds([matrix for matrix, _ in self._matrices()], self.ranks)

    def _directions(self, matrices: dict[int, tuple[Tensor, dict[str, Any]]]) -> dict[int, Tensor]:
        updates, gradients, averages, momenta = {}, {}, [], []
        for index, (matrix, group) in matrices.items():
            if matrix.grad is None:  # it still travels, since the routes are fixed
                updates[index] = torch.zeros_like(local(matrix), dtype=self.dtype)
                continue
            if "momentum_buffer" not in (state := self.state[matrix]):
                state["momentum_buffer"] = torch.zeros_like(matrix)
            gradients[index] = local(matrix.grad)
            averages.append(local(state["momentum_buffer"]))
            momenta.append(group["momentum"])
        if gradients:
            directions, numbers = self.compiled.get(_with_momentum, _with_momentum), self._numbers(momenta, averages[0])
            found = directions([*gradients.values()], averages, numbers, self.nesterov, self.dtype)
            updates.update(zip(gradients, found, strict=True))
        return updates

    def _orthogonalise(self, wholes: dict[int, Tensor]) -> None:
        """In place, with equal shapes batched."""
        matrices, by_shape, beta = self._matrices(), defaultdict(list), self.neuron_beta
        for index, whole in wholes.items():
            matrix, group = matrices[index]
            if matrix.grad is None:
                continue
            views = means = (layout := group["matrices"]).split(whole)
            if beta is not None:
                means = layout.split(self._neuron_squares(matrix, group).unsqueeze(0 if layout.transposed else 1))
            for view, mean in zip(views, means, strict=True):
                by_shape[view.size(0) * view.size(1), view.size(2)].append((view, mean))
        for (rows, columns), pairs in by_shape.items():
            size = max(1, BATCH_ELEMENTS // (rows * columns))
            for start in range(0, len(pairs), size):
                self._orthogonalise_together(*zip(*pairs[start : start + size], strict=True))

    def _orthogonalise_together(self, views: tuple[Tensor, ...], means: tuple[Tensor, ...]) -> None:
        stack = torch.stack([view.flatten(0, 1) for view in views])
        orthogonal = self.compiled.get(_orthogonal, _orthogonal)
        if self.neuron_beta is None:
            stack = orthogonal(stack, self.iterations, self.coefficients, None, None)
        else:
            squares, (beta,) = torch.stack([each.flatten() for each in means]), self._numbers([self.neuron_beta], stack)
            stack = orthogonal(stack, self.iterations, self.coefficients, squares, beta)
            _unstack(squares, means)
        _unstack(stack, views)

    def _neuron_squares(self, matrix: Tensor, group: dict[str, Any]) -> Tensor:
        """Whole on every rank, so that a checkpoint does not depend on which rank had the matrix."""
        state, neurons = self.state[matrix], matrix.size(int(group["matrices"].transposed))
        squares = state["neuron_squares"] if "neuron_squares" in state else torch.zeros(neurons)
        state["neuron_squares"] = squares.to(self.accelerator or local(matrix).device, torch.float32)
        return state["neuron_squares"]

    def _share_neuron_squares(self, round_: Round) -> None:
        matrices = self._matrices()
        squares = {index: self._neuron_squares(*matrices[index]) for index in round_.indices}
        flat = torch.cat([each * (index in round_.owned) for index, each in squares.items()])
        dist.all_reduce(flat, group=self.ranks)
        torch._foreach_copy_([*squares.values()], flat.split([len(each) for each in squares.values()]))

    def _step_adamw(self, group: dict[str, Any]) -> None:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        if not parameters:
            return
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state.update(exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
            state["step"] = torch.as_tensor(state.get("step", 0.0), device=parameter.device)
        adamw(
            [local(parameter) for parameter in parameters],
            [local(parameter.grad) for parameter in parameters],
            [local(state["exp_avg"]) for state in states],
            [local(state["exp_avg_sq"]) for state in states],
            [],
            [state["step"] for state in states],
            fused=has_fused_kernels(parameters[0]),
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
