"""What a step asks of an accelerator and of the network, on 8 and 64 ranks, without either."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial

import pytest
import torch

from lmexp.contracts import IGNORED
from lmexp.models import MLP, MoE
from lmexp.objectives import CrossEntropy, Objective
from lmexp.optim import AdamW, Muon
from lmexp.parallel import Mesh
from lmexp.sync import DiLoCo, Replicas, Sparta
from tests.parallel.deepspeed.training import Experiment
from tests.parallel.meta_device import Meta, MixedDevices, Watch, apart, fake_job

pytestmark = pytest.mark.full


@dataclass
class Job:
    ranks: int
    rank: int
    layout: Mesh
    optimizer: type = AdamW
    micro_batches: int = 2
    replicas: int = 1
    packed: bool = True
    shape: dict = field(default_factory=dict)
    training: dict = field(default_factory=dict)
    precision: str = "fp32"
    blocks_per_stage = 2

    @property
    def sizes(self):
        """Of the axes, outermost first."""
        layout = self.layout
        data = self.ranks // (self.replicas * layout.stages * layout.tp)
        replicate = layout.replicate if layout.zero_stage else data
        inside = {"pipeline": layout.stages, "replicate": replicate, "shard": data // replicate, "tensor": layout.tp}
        return {"replica": self.replicas} | inside

    def place(self, rank):
        return dict(
            zip(self.sizes, map(int, torch.unravel_index(torch.tensor(rank), (*self.sizes.values(),))), strict=True)
        )

    def line(self, *axes):
        own = {axis: index for axis, index in self.place(self.rank).items() if axis not in axes}
        return tuple(rank for rank in range(self.ranks) if own.items() <= self.place(rank).items())

    def among_data_ranks(self, size, neighbours):
        """The `size` neighbours that this rank is grouped with, or else those at its place in the other groups."""
        line = self.line("replicate", "shard")
        index = line.index(self.rank)
        return line[index - index % size :][:size] if neighbours else line[index % size :: size]


WIDTHS = {"width": 128, "heads": 4, "mlp_width": 128, "vocab_size": 256}  # which 64 ranks shard without padding
EXPERTS = {"shape": {"mlp": partial(MoE, experts=8, balance="bias")}, "precision": "bf16"}
TIED = {"tie_embeddings": True, "qk_norm": True}
JOBS = {
    "single": Job(1, 0, Mesh(), Muon),
    "ddp": Job(8, 3, Mesh(), packed=False),
    "ddp_muon": Job(64, 63, Mesh(), Muon),
    "fsdp": Job(64, 40, Mesh(zero_stage=3), Muon),
    "fsdp_grad_and_optimizer": Job(8, 0, Mesh(zero_stage=2)),
    "fsdp_offload": Job(8, 1, Mesh(zero_stage=3, offload=True), Muon, micro_batches=1),
    "hsdp": Job(64, 9, Mesh(zero_stage=3, replicate=8)),
    "tp_ddp": Job(8, 5, Mesh(tp=2), shape=TIED),
    "tp_fsdp": Job(64, 7, Mesh(zero_stage=3, tp=4), Muon, packed=False),
    "first_stage_ddp": Job(8, 1, Mesh(stages=2), shape=TIED),
    "middle_stage_ddp": Job(64, 20, Mesh(stages=4, schedule="gpipe"), Muon, micro_batches=4, shape=TIED),
    "last_stage_tp_hsdp": Job(64, 45, Mesh(zero_stage=3, replicate=2, stages=2, tp=2), Muon, shape=TIED),
    "sync_ddp": Job(8, 6, Mesh(), Muon, replicas=4),
    "sync_tp_fsdp": Job(64, 37, Mesh(zero_stage=3, tp=2), replicas=4),
    "sequence_parallel_fsdp": Job(64, 7, Mesh(zero_stage=3, tp=4, sequence_parallel=True), shape=TIED),
    "cp_ddp": Job(64, 13, Mesh(cp=4), Muon, shape={"sliding_window": 4, "full_attention_layers": 2}),
    "cp_tp_fsdp": Job(64, 22, Mesh(zero_stage=3, tp=2, cp=2)),
    "ep_ddp": Job(64, 50, Mesh(ep=8), **EXPERTS),
    "ep_fsdp": Job(64, 27, Mesh(zero_stage=3, ep=8), Muon, **EXPERTS),
    "ep_first_stage": Job(64, 5, Mesh(stages=2, ep=4), **EXPERTS),
}


def take_steps(job, tamper=None):
    """The groups made, the reported bytes of a step, and what was seen at the start and in each of two steps."""
    rows = job.micro_batches * job.ranks * job.layout.ep // job.layout.model_ranks
    shape = WIDTHS | {"layers": job.blocks_per_stage * job.layout.stages} | job.shape
    experiment = Experiment(partial(job.optimizer), job.precision, rows=rows, micro_batch_size=1, shape=shape)
    spec = replace(experiment.spec(), hardware=Meta(), replicas=job.replicas, isolated=job.packed, **job.training)
    methods = {"diloco": DiLoCo(every=1), "sparta": Sparta(total_steps=2, seed=0, p=0.5, delay=1)}
    routed = 2 * spec.seq_len // job.layout.ep  # a token has two experts
    if tamper:
        spec.model.block_modules()[0].register_forward_hook(tamper)
    with fake_job(job.rank, job.ranks, sharded=len(job.line("shard", "tensor")) > 1, routed=routed) as made:
        with Watch() as start:
            strategy = job.layout.start(spec, job.layout.arrange(spec, job.ranks), None)
            sync = Replicas(methods if job.replicas > 1 else {}, strategy.weights(), strategy.peers)
        steps = [Watch(), Watch()]
        for step, watch in enumerate(steps, 1):
            batch = experiment.batch(step, slice(strategy.share.first, None, strategy.share.stride))
            with watch:
                result = strategy.train_step(batch if job.packed else replace(batch, positions=None), step, 1.0)
                sync.after_step(step)
                strategy.finish_step(result)
    return made, strategy.bytes_per_step, start, *steps


def expected_collectives(job):
    """By kind and members. The model is small enough for one bucket of gradients, and one round of Muon's."""
    layout, blocks, passes = job.layout, job.blocks_per_stage, job.micro_batches
    stage, units, counts = job.place(job.rank)["pipeline"], blocks + 1, Counter()  # FSDP's units: blocks and the rest

    def add(kind, axes, count):
        if len(line := job.line(*axes.split())) > 1 and count:
            counts[kind, line] += count

    add("all_reduce", "pipeline replicate shard tensor", 1)  # the loss and the norm
    add("all_reduce", "tensor", job.shape.get("qk_norm", False) or layout.sequence_parallel)  # whole weights' gradients
    # The embedding's output; and the loss's maxima, its sums, and the gradient of the head's input.
    # Z-loss adds the targets' logits. A function of the logits gathers them instead of the first two, in both passes.
    is_last, objective = stage == layout.stages - 1, job.training.get("objective")
    gathers, has_z_loss = isinstance(objective, Squared), isinstance(objective, CrossEntropy)
    add("all_reduce", "tensor", passes * ((stage == 0) + (1 if gathers else 3 + has_z_loss) * is_last))
    add("all_gather", "tensor", 2 * passes * is_last * gathers)
    if layout.sequence_parallel:
        add("all_gather", "tensor", (4 * blocks + 2) * passes)
        add("reduce_scatter", "tensor", 4 * blocks * passes)
    else:
        add("all_reduce", "tensor", 4 * blocks * passes)
    if layout.cp > 1:  # into attention and out of it, in both passes
        counts["all_to_all", job.among_data_ranks(layout.cp, neighbours=True)] += 4 * blocks * passes
    if layout.ep > 1:  # likewise, after the counts
        counts["all_to_all", job.among_data_ranks(layout.ep, neighbours=True)] += 5 * blocks * passes
        others = job.among_data_ranks(layout.ep, neighbours=False)
        sharded = {"all_gather": 2 * blocks * passes, "reduce_scatter": blocks * passes}
        counts += {
            (kind, others): count for kind, count in (sharded if layout.zero_stage else {"all_reduce": 1}).items()
        }
    add("all_reduce", "replica", 2)  # DiLoCo and SPARTA
    neighbours = (stage > 0) + (stage < layout.stages - 1)
    add("send", "pipeline", neighbours * passes)
    add("recv", "pipeline", neighbours * passes)
    if neighbours == 1 and job.shape.get("tie_embeddings"):
        counts["all_reduce", (job.line("pipeline")[0], job.line("pipeline")[-1])] += 1
    if layout.zero_stage:
        regathers = layout.zero_stage == 3 and not neighbours  # blocks twice in each pass, and the rest once
        add("all_gather", "shard", passes * (units + blocks) if regathers else units)
        add("reduce_scatter", "shard", units if neighbours else units * passes)
    add("all_reduce", "replicate", units if layout.zero_stage else 1)
    if job.optimizer is Muon:  # parts go to their owners, unless those hold copies, and updates come back
        add("all_to_all", "replicate shard tensor", 1 + (len(job.line("shard", "tensor")) > 1))
    return counts


@pytest.mark.parametrize("name", JOBS)
def test_a_step_waits_and_sends_only_as_its_layout_must(name):
    job = JOBS[name]
    made, reported_bytes, start, first, second = apart(take_steps, job)

    # For the loss and norm; for offloaded updates; for the experts' loads, and for the sizes of each exchange.
    routes = job.layout.ep > 1
    waits = 1 + job.layout.offload + routes * (1 + job.blocks_per_stage * job.micro_batches)
    assert second.waits == ["copy to cpu"] * waits
    assert second.collectives == expected_collectives(job)
    assert (
        second.host_collectives == (len(job.line("replicate", "shard")) > 1) + routes
    )  # the counts of targets and loads
    assert second.host_products == 0
    inside_replica = sum(sent for members, sent in second.bytes_sent.items() if members != job.line("replica"))
    if routes and job.layout.zero_stage:  # FSDP pads each router's 8 rows to one for each rank, which is not reported
        reported_bytes += 3 * job.blocks_per_stage * job.micro_batches * (job.ranks - 8) * WIDTHS["width"] * 2
    assert reported_bytes == pytest.approx(inside_replica, rel=0.02)
    if not job.layout.zero_stage and len(copies := job.line("replicate")) > 1:
        assert second.in_backward["all_reduce", copies] == 1, "the gradients' sum must overlap the backward pass"

    assert len({*made, tuple(range(job.ranks))}) == len(made) + 1, "equal groups were made twice"
    assert first.groups | second.groups <= start.groups, "a communicator would be made in mid-step"


class Penalised(MLP):
    def forward(self, hidden):
        return super().forward(hidden), {"penalty": hidden.square().mean(-1)}


class Squared(Objective):
    def token_losses(self, logits, targets):
        return {"loss": logits.square().mean(dim=1)}


Z_LOSS = CrossEntropy(z_loss=0.1)


@pytest.mark.parametrize(
    ("name", "objective"),
    [("fsdp", Squared()), ("first_stage_ddp", Z_LOSS), *(("last_stage_tp_hsdp", each) for each in (Z_LOSS, Squared()))],
)
def test_own_ideas_send_no_more_than_split_logits_and_wait_once_more_for_their_values(name, objective):
    training = {"objective": objective, "ema_decay": 0.9, "skip_spikes": 6}
    job = replace(JOBS[name], shape=JOBS[name].shape | {"mlp": Penalised}, training=training)
    second = apart(take_steps, job)[-1]
    assert second.waits == ["copy to cpu"] * 2
    assert second.collectives == expected_collectives(job)


@pytest.mark.parametrize("cp", [1, 2])
def test_the_head_takes_only_the_tokens_that_have_a_target(cp):
    first = apart(take_steps, Job(cp, cp - 1, Mesh(cp=cp), shape={"vocab_size": 200}))[-2]
    own = Experiment(rows=2).batch(1).targets.chunk(cp, dim=1)[-1]
    assert first.product_rows[200] == (own != IGNORED).sum(dim=1).clamp(min=1).sum() < own.numel()


def add_a_host_tensor(block, inputs, hidden):
    return hidden + torch.zeros(hidden.size(-1))


def read_a_value(block, inputs, hidden):
    return hidden * hidden.mean().item()


def sum_over_all_ranks(block, inputs, hidden):
    torch.distributed.all_reduce(hidden.detach())


def test_faults_are_seen():
    job = Job(8, 0, Mesh(), micro_batches=1)
    with pytest.raises(MixedDevices):
        apart(take_steps, job, add_a_host_tensor)
    assert apart(take_steps, job, read_a_value)[-1].waits == ["item", "copy to cpu"]
    collectives = apart(take_steps, job, sum_over_all_ranks)[-1].collectives
    assert collectives - expected_collectives(job) == {("all_reduce", tuple(range(8))): 1}
