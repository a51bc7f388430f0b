"""What cannot work is refused before launch, and what an idea costs is known by then."""

import pytest
import torch

from lmexp.config import compose
from lmexp.errors import UserError
from lmexp.models import Context, Embedding
from lmexp.models.kernels.attention import Mask, dense_mask
from lmexp.models.kernels.flex import FLEX_BLOCK, block_mask
from lmexp.run import Run
from tests.ideas.helpers import IDEAS

CARRIED = {
    "integers": lambda ids, hidden: ids,
    "heads_second": lambda ids, hidden: hidden.unflatten(-1, (4, -1)).transpose(1, 2),
    "length_first": lambda ids, hidden: hidden.transpose(0, 1),
    "one_for_a_row": lambda ids, hidden: hidden[:, :1],
}


class Carries(Embedding):
    def __init__(self, config, kind):
        super().__init__(config)
        self.kind = kind

    def forward(self, input_ids, context):
        hidden = super().forward(input_ids, context)
        context.carry["odd"] = CARRIED[self.kind](input_ids, hidden)
        return hidden


def run_of(small, overrides):
    return Run(compose([*small, "model.layers=4", *overrides.split()], [str(IDEAS)]))


CARRIES = f"model.embedding._target_={__name__}.Carries +model.embedding.kind"
REFUSED = {
    "experiment=looped parallel=pipeline": "cannot begin at block 2",
    "experiment=looped parallel=deepspeed_pipeline": "cannot begin at block 2",
    "experiment=looped parallel=tp parallel.sequence_parallel=true": "each block to run once",
    **{f"{CARRIES}={kind} parallel=pipeline": r"carry\['odd'\] is another kind" for kind in CARRIED},
    f"{CARRIES}=integers parallel=deepspeed_pipeline": r"carry\['odd'\] is another kind",
    "model/attention=delta_net parallel=cp": "a state that runs along the row",
    "model.causal=false": "a token sees the next one",
    "model.causal=false objective=multi_token": "a token sees the next one",
    f"experiment=masked_diffusion eval=[loss,perplexity] eval.perplexity.path={__file__}": "eval.perplexity may score",
}


@pytest.mark.parametrize(
    "overrides",
    [pytest.param(each, marks=[pytest.mark.full] * ("deepspeed" in each)) for each in REFUSED],
    ids=lambda each: each.replace(CARRIES, "carry").replace(__file__, ""),
)
def test_what_cannot_work_is_refused(small, overrides):
    with pytest.raises(UserError, match=REFUSED[overrides]):
        run_of(small, overrides).check()


@pytest.mark.full
def test_a_teachers_loop_may_not_cross_stages_either(lmexp, small):
    lmexp("--config-dir", IDEAS, *small, "experiment=looped", "model.layers=4", "train.steps=1", "run.dir=teacher")
    with pytest.raises(UserError, match=r"The teacher .* cannot begin at block 2"):
        run_of(small, f"objective=distill objective.teacher={lmexp.folder / 'teacher'} parallel=pipeline").check()


@pytest.mark.full
def test_a_causal_run_is_not_ranked_against_one_that_is_not(lmexp, small):
    command = ["--config-dir", IDEAS, *small, "train.steps=1", "model.vocab_size=258"]
    lmexp(*command, "run.dir=causal")
    lmexp(*command, "experiment=masked_diffusion", "run.dir=masked")
    assert "1 without a value" in lmexp("compare", "causal", "masked").output  # it has no val/loss
    assert "model.causal" in lmexp("compare", "causal", "masked", "--metric", "train/loss", status=2).output


def test_flops_are_those_of_a_count_by_hand(small):
    """A weight takes 6 for each use. A query's scores and their sum of values take 12 for each key and feature."""
    width, inner, head, mean_keys = 32, 48, 32 * 257, (1 + 16) / 2
    block = 6 * (2 * width * width + 2 * width * 16 + 3 * width * inner) + 12 * width * mean_keys
    assert run_of(small, "").flops_per_token == 4 * block + 6 * head
    assert run_of(small, "experiment=looped").flops_per_token == 6 * block + 6 * head
    assert run_of(small, "experiment=alibi").flops_per_token == 4 * block + 6 * head
    further = 6 * (2 * width * width + 3 * width * inner + head * 15 / 16)  # the last token has no token after next
    assert run_of(small, "objective=multi_token").flops_per_token == 4 * block + 6 * head + further
    both_ways = 4 * (block + 12 * width * (16 - mean_keys)) + 6 * 32 * 258
    assert run_of(small, "experiment=masked_diffusion").flops_per_token == both_ways


@pytest.mark.parametrize("recomputed", [False, True])
def test_a_loop_has_the_weights_of_its_blocks_and_the_activations_of_its_runs(small, recomputed):
    runs = (
        run_of(small, f"{each} train.activation_checkpointing={recomputed}")
        for each in ("experiment=looped", "", "model.layers=6")
    )
    looped, four, six = (run.workload.memory(run.dims) for run in runs)
    assert looped == four | {"activations": six["activations"]} != four


@pytest.mark.full
@torch.no_grad()  # a CPU has the forward kernel only
def test_score_mod_under_flex_attention_equals_the_dense_path():
    length = 2 * FLEX_BLOCK + 5
    positions = torch.stack([torch.arange(length) % size for size in (100, 150)])
    q, k, v = (torch.randn(2, heads, length, 32) for heads in (4, 2, 2))
    context = Context(positions, positions).replace(heads=8, tensor_rank=1, tensor_ranks=2)

    def changed(scores, head, query_position, key_position):
        return scores * (1 + head / 8) - (query_position - key_position) / (head + 1) + key_position % 3

    masks = {"flex": block_mask(positions), "sdpa": dense_mask(positions, torch.float32)}
    flex, dense = (
        context.replace(mask=Mask(*each, positions=positions)).attend(q, k, v, score_mod=changed)
        for each in masks.items()
    )
    torch.testing.assert_close(flex, dense, atol=2e-3, rtol=2e-3)
