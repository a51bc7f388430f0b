"""The two DeepSpeed layouts: what they make of a workload, and what they refuse."""

from dataclasses import replace
from typing import Any, Literal

import torch
from pydantic import PositiveInt, ValidationError

from lmexp.contracts import SavedState, Strategy
from lmexp.errors import UserError
from lmexp.optim import is_elementwise, parameter_groups
from lmexp.parallel.deepspeed.config import engine_config, expected_values
from lmexp.parallel.deepspeed.config_file import ConfigFile, Ours
from lmexp.parallel.deepspeed.file_keys import ZERO
from lmexp.parallel.deepspeed.library import load_deepspeed, require_deepspeed
from lmexp.parallel.layout import Grid, Layout, Workload, split_batch, split_blocks
from lmexp.parallel.traffic import stage_parameters

OFFLOAD_KEYS = {ZERO + "offload_optimizer.device": 1, ZERO + "offload_param.device": 3}
"""Each with the first ZeRO stage that can do it."""


class _DeepSpeedLayout(Layout):
    needs_process_group = True
    live_weights = False  # ZeRO overwrites the weights from its own partitions
    usual_zero_stage: int

    def __init__(
        self, stages: int | list[int], zero_stage: int | None, offload: bool | None, config: str | dict[str, Any] | None
    ) -> None:
        require_deepspeed()
        self.stages, self.zero_stage, self.offload = stages, zero_stage, offload
        self.file = ConfigFile(config)
        # The contents take the path's place, so that the run folder alone can resume.
        self.settled = {"config": self.file.contents} if self.file.contents else {}

    @property
    def model_ranks(self) -> int:
        return self.stages if isinstance(self.stages, int) else len(self.stages)

    @property
    def fewest_processes(self) -> int:
        return max(2, self.model_ranks)  # on one rank, ZeRO would have nothing to shard

    def arrange(self, workload: Workload, processes: int) -> Grid:
        self.notes = [
            f"{self.file.name}: the {section} section is replaced by lmexp's own `{ours}`."
            for section, ours in self.file.replaced().items()
        ]
        zero_stage = self._choose_zero_stage(workload)
        self._check_workload(workload, zero_stage)
        grid = self._grid(workload, processes, zero_stage)
        self.file.check(expected_values(workload, grid) | self._expected_offload())
        if len(grid.stages) > 1:
            _check_stages(workload, grid)
        self._validate(workload, grid)
        return grid

    def _engine_config(self, workload: Workload, grid: Grid) -> dict[str, Any]:
        return engine_config(workload, grid, self.file, self._offloaded(grid.zero_stage))

    def _choose_zero_stage(self, workload: Workload) -> int:
        if self.zero_stage is not None:
            return self.zero_stage
        key = ZERO + "stage"
        if self.file.contents and key not in self.file.given:
            return 0  # as DeepSpeed reads such a file
        if (stage := self.file.get(key, int)) is not None:
            if stage not in range(4):
                raise UserError(f"{self.file.quote(key)}: ZeRO's stages are 0 to 3.")
            return stage
        if is_elementwise(workload.optimizer) or self.offload:
            return self.usual_zero_stage
        note = (
            f"ZeRO stage 0, since {_optimizer_name(workload)} needs whole parameters: "
            f"optimizer=adamw would run under stage {self.usual_zero_stage}."
        )
        self.notes = [*self.notes, note]
        return 0

    def _offloaded(self, zero_stage: int) -> list[str]:
        """The keys whose tensors rest in host memory."""
        for key in OFFLOAD_KEYS:
            if self.file.get(key, str) not in (None, "none", "cpu"):
                raise UserError(f'{self.file.quote(key)}, but lmexp offloads only to "cpu".')
        wanted = [key for key in OFFLOAD_KEYS if self.offload or self.file.get(key, str) == "cpu"]
        return [key for key in wanted if zero_stage >= OFFLOAD_KEYS[key]]

    def _expected_offload(self) -> dict[str, Ours]:
        if self.offload is None:
            return {key: Ours(self.file.get(key, str), "parallel.config") for key in OFFLOAD_KEYS}
        ours = Ours("cpu" if self.offload else "none", f"parallel.offload={self.offload}".lower())
        return dict.fromkeys(OFFLOAD_KEYS, ours)

    def _check_workload(self, workload: Workload, zero_stage: int) -> None:
        if zero_stage > 1 and isinstance(self, DeepSpeedPipeline):
            chosen = f"parallel.zero_stage={zero_stage}" if self.zero_stage else self.file.quote(ZERO + "stage")
            raise UserError(
                f"{chosen}, but DeepSpeed's pipeline takes only ZeRO 0 or 1: "
                "choose one of those, or use parallel=deepspeed."
            )
        if workload.replicas > 1:
            raise UserError(
                f"DeepSpeed shares gradients among all its ranks, so it cannot hold sync.replicas="
                f"{workload.replicas}: use sync=none, or parallel=ddp, fsdp or pipeline."
            )
        if getattr(workload.model, "quantized", False):
            raise UserError("A quantized model does not run on DeepSpeed: use quantize=none, or parallel=fsdp.")
        if zero_stage and not is_elementwise(workload.optimizer):
            raise UserError(
                f"ZeRO {zero_stage} flattens the parameters, and {_optimizer_name(workload)} needs them "
                "whole: use optimizer=adamw. (ZeRO 0 and parallel=fsdp take any optimizer.)"
            )
        if self.offload and not zero_stage:
            raise UserError("ZeRO 0 has no shards for parallel.offload=true to move: set parallel.zero_stage=1.")
        if self._offloaded(zero_stage) and workload.precision.weights == torch.bfloat16:
            raise UserError("DeepSpeed's offload needs fp32 weights to update: use precision=bf16_mixed.")

    def _grid(self, workload: Workload, processes: int, zero_stage: int) -> Grid:
        stages = split_blocks(workload.model, self.stages)
        data_ranks, left_over = divmod(processes, len(stages))
        if left_over:
            raise UserError(
                f"parallel.stages={self.stages} needs a multiple of {len(stages)} processes, and there are "
                f"{processes}: set hw.devices={len(stages)}, or change the stages."
            )
        size = workload.micro_batch_size or self._micro_batch_size_of_file(workload.batch_size // data_ranks)
        size, count = split_batch(replace(workload, micro_batch_size=size), data_ranks, len(stages))
        shard = data_ranks if zero_stage else 1
        return Grid(
            replicas=1,
            stages=stages,
            replicate=data_ranks // shard,
            shard=shard,
            tensor=1,
            micro_batch_size=size,
            micro_batches=count,
            zero_stage=zero_stage,
            offload=bool(self._offloaded(zero_stage)),
            micro_batches_in_flight=min(count, len(stages)),
            gather_dtype=workload.precision.weights,
        )

    def _micro_batch_size_of_file(self, rows: int) -> int | None:
        """Only if it fits a rank's rows. One that does not is then reported as a conflict."""
        count = self.file.get("gradient_accumulation_steps", int)
        size = self.file.get("train_micro_batch_size_per_gpu", int) or (count and rows // count)
        return size if size and size > 0 and rows % size == 0 else None

    def _validate(self, workload: Workload, grid: Grid) -> None:
        """Let DeepSpeed judge the file's values here, rather than in every worker."""
        deepspeed = load_deepspeed(workload.hardware.device_type)
        config = self._engine_config(workload, grid)
        del config["train_batch_size"]  # it would be held against this process's own world size
        try:
            deepspeed.DeepSpeedConfig(config)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            raise UserError(f"{self.file.name} has {key} = {first['input']!r}: {first['msg']}.") from None
        except (AssertionError, ValueError) as error:
            raise UserError(f"DeepSpeed refuses {self.file.name}: {error}") from None


class DeepSpeed(_DeepSpeedLayout):
    """Data parallelism under ZeRO. A key left at None follows the `config` file."""

    usual_zero_stage = 2

    def __init__(
        self,
        zero_stage: Literal[0, 1, 2, 3] | None = None,
        offload: bool | None = None,
        config: str | dict[str, Any] | None = None,
    ) -> None:
        super().__init__(1, zero_stage, offload, config)

    def start(self, workload: Workload, grid: Grid, saved: SavedState | None) -> Strategy:
        load_deepspeed(workload.hardware.device_type)
        from lmexp.parallel.deepspeed.zero import ZeroStrategy

        return ZeroStrategy(workload, grid, self._engine_config(workload, grid), saved)


class DeepSpeedPipeline(_DeepSpeedLayout):
    """DeepSpeed's pipeline engine. Ranks left over are data-parallel, under ZeRO 0 or 1."""

    usual_zero_stage = 1

    def __init__(
        self,
        stages: PositiveInt | list[PositiveInt] = 2,
        zero_stage: Literal[0, 1, 2, 3] | None = None,  # 2 and 3 pass here, to be refused with the reason
        offload: bool | None = None,
        config: str | dict[str, Any] | None = None,
    ) -> None:
        super().__init__(stages, zero_stage, offload, config)
        if self.model_ranks < 2:
            raise UserError(f"parallel.stages={stages} is no pipeline: give 2 or more, or use parallel=deepspeed.")

    def start(self, workload: Workload, grid: Grid, saved: SavedState | None) -> Strategy:
        load_deepspeed(workload.hardware.device_type)
        from lmexp.parallel.deepspeed.pipeline import PipelineStrategy

        return PipelineStrategy(workload, grid, self._engine_config(workload, grid), saved)


def _check_stages(workload: Workload, grid: Grid) -> None:
    """Under ZeRO 1 the stages meet once per rate of weight decay, and would hang if one lacked a rate."""
    groups = parameter_groups(workload.model, workload.decay_norms_and_biases)
    decays = {weight: group.get("weight_decay") for group in groups for weight in group["params"]}
    rates = [
        {decays.pop(weight) for weight in stage_parameters(workload.model, grid, stage) if weight in decays}
        for stage in range(len(grid.stages))
    ]
    if not all(rates):
        raise UserError("DeepSpeed's pipeline needs weights to train on every stage: use parallel=pipeline.")
    if grid.zero_stage and any(each != rates[0] for each in rates):
        raise UserError(
            "ZeRO 1 needs norms or biases to train on every pipeline stage, or on none: set parallel.zero_stage=0."
        )


def _optimizer_name(workload: Workload) -> str:
    return getattr(workload.optimizer.func, "__name__", "this optimizer")
