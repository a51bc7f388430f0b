"""The two DeepSpeed layouts: the ZeRO stage, the offloading and the parallel dimensions that they choose."""

from dataclasses import replace
from typing import Any, Literal

from lmexp.contracts import SavedState, Strategy
from lmexp.errors import UserError
from lmexp.optim import is_elementwise
from lmexp.parallel.deepspeed.config_file import ConfigFile, Expected
from lmexp.parallel.deepspeed.engine_config import engine_config, expected_values, validate
from lmexp.parallel.deepspeed.file_keys import ZERO
from lmexp.parallel.deepspeed.library import load_deepspeed, require_deepspeed
from lmexp.parallel.deepspeed.refusals import check_spec, check_stages, optimizer_name
from lmexp.parallel.dims import ParallelDims, Ranks, split_batch, split_blocks
from lmexp.parallel.layout import Layout
from lmexp.parallel.spec import TrainSpec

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
        self.resolved_config = {"config": self.file.contents} if self.file.contents else {}

    @property
    def fewest_processes(self) -> int:
        return max(2, self.model_ranks)  # on one rank, ZeRO would have nothing to shard

    def arrange(self, spec: TrainSpec, processes: int) -> ParallelDims:
        spec.hardware.require_feature("deepspeed")
        self.notes = [
            f"{self.file.name}: the {section} section is replaced by lmexp's own `{ours}`."
            for section, ours in self.file.replaced().items()
        ]
        zero_stage = self._choose_zero_stage(spec)
        if self.offload and not zero_stage:
            raise UserError("ZeRO 0 has no shards for parallel.offload=true to move: set parallel.zero_stage=1.")
        check_spec(spec, zero_stage, offloads=bool(self._offloaded(zero_stage)))
        dims = self._dims(spec, processes, zero_stage)
        self.file.check(expected_values(spec, dims) | self._expected_offload())
        if len(dims.stages) > 1:
            check_stages(spec, dims)
        validate(self._engine_config(spec, dims), self.file, spec.hardware.device_type)
        return dims

    def start(self, spec: TrainSpec, dims: ParallelDims, saved: SavedState | None) -> Strategy:
        load_deepspeed(spec.hardware.device_type)
        from lmexp.parallel.deepspeed.pipeline import PipelineStrategy
        from lmexp.parallel.deepspeed.zero import ZeroStrategy

        kind = PipelineStrategy if self.pp > 1 else ZeroStrategy
        return kind(spec, dims, self._engine_config(spec, dims), saved)

    def _engine_config(self, spec: TrainSpec, dims: ParallelDims) -> dict[str, Any]:
        return engine_config(spec, dims, self.file, self._offloaded(dims.zero_stage))

    def _choose_zero_stage(self, spec: TrainSpec) -> int:
        if self.zero_stage is not None:
            return self.zero_stage
        if (stage := self.file.zero_stage()) is not None:
            return stage
        if is_elementwise(spec.optimizer) or self.offload:
            return self.usual_zero_stage
        note = (
            f"ZeRO stage 0, since {optimizer_name(spec)} needs whole parameters: "
            f"optimizer=adamw would run under stage {self.usual_zero_stage}."
        )
        self.notes = [*self.notes, note]
        return 0

    def _offloaded(self, zero_stage: int) -> list[str]:
        """The keys whose tensors rest in host memory."""
        wanted = [key for key in OFFLOAD_KEYS if self.file.offloads(key) or self.offload]
        return [key for key in wanted if zero_stage >= OFFLOAD_KEYS[key]]

    def _expected_offload(self) -> dict[str, Expected]:
        if self.offload is None:
            return {key: Expected(self.file.get(key, str), "parallel.config") for key in OFFLOAD_KEYS}
        ours = Expected("cpu" if self.offload else "none", f"parallel.offload={self.offload}".lower())
        return dict.fromkeys(OFFLOAD_KEYS, ours)

    def _dims(self, spec: TrainSpec, processes: int, zero_stage: int) -> ParallelDims:
        stages, dp_size = split_blocks(spec.model, self.stages), self._dp_size(processes)
        size = spec.micro_batch_size or self.file.micro_batch_size(spec.global_batch_size // dp_size)
        size, count = split_batch(replace(spec, micro_batch_size=size), dp_size, len(stages))
        shard = dp_size if zero_stage else 1
        return ParallelDims(
            replicas=1,
            stages=stages,
            dp_replicate=dp_size // shard,
            dp_shard=shard,
            tp=1,
            micro_batch_size=size,
            micro_batches=count,
            zero_stage=zero_stage,
            offload=bool(self._offloaded(zero_stage)),
            keeps_frozen_whole=True,
            regathers_ends=True,
            micro_batches_in_flight=min(count, len(stages)),
            param_dtype=spec.precision.weights,
        )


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


class DeepSpeedPipeline(_DeepSpeedLayout):
    """DeepSpeed's pipeline engine. Ranks left over are data-parallel, under ZeRO 0 or 1."""

    usual_zero_stage = 1

    def __init__(
        self,
        stages: Ranks | list[Ranks] = 2,
        zero_stage: Literal[0, 1, 2, 3] | None = None,  # 2 and 3 pass here, to be refused with the reason
        offload: bool | None = None,
        config: str | dict[str, Any] | None = None,
    ) -> None:
        super().__init__(stages, zero_stage, offload, config)
        if self.model_ranks < 2:
            raise UserError(f"parallel.stages={stages} is no pipeline: give 2 or more, or use parallel=deepspeed.")

    def _choose_zero_stage(self, spec: TrainSpec) -> int:
        zero_stage = super()._choose_zero_stage(spec)
        if zero_stage > 1:
            chosen = f"parallel.zero_stage={zero_stage}" if self.zero_stage else self.file.quote(ZERO + "stage")
            raise UserError(
                f"{chosen}, but DeepSpeed's pipeline takes only ZeRO 0 or 1: "
                "choose one of those, or use parallel=deepspeed."
            )
        return zero_stage
