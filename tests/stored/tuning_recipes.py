"""The commands with which 0.2.0 made its stored runs. They leave the optimizer, the length and the rows to defaults."""

PAUSE, END = 2, 4
MADE_IN = "/tmp/runs"
COMMON = "train.batch_size=4 precision=fp32 hw=cpu hw.threads=1 run.sample_tokens=0 eval.loss.every=2 eval.loss.limit=2"
DECODER = "model.width=8 model.layers=1 model.heads=2 model.kv_heads=1 model.mlp_width=8"
TEXT = "data=text data.path=tides.jsonl data.seq_len=16 tokenizer=chars"
HUB_MODEL = "model.name=example/tiny-llama"
BASE = f"{COMMON} {DECODER} {TEXT} model.dropout=0.1 optimizer=sgd train.steps=2 run.dir=base".split()
RECIPES = {
    "tuned": f"model=hf {HUB_MODEL} data=chat data.path=chats.jsonl data.seq_len=128",
    "lora": f"experiment=lora {HUB_MODEL} data.path=chats.jsonl adapter.rank=2 adapter.dropout=0.1",
    "lora_over_run": f"{DECODER} {TEXT} adapter=lora adapter.rank=2 init_from=base",
    "dpo": f"experiment=dpo {HUB_MODEL} data.path=pairs.jsonl adapter.rank=2 init_from=lora",
    "dpo_whole": f"model=hf {HUB_MODEL} objective=dpo data=preference data.path=pairs.jsonl data.seq_len=64",
    "grpo": f"experiment=grpo_toy {DECODER} objective.reward._target_=lmexp.objectives.Pattern "
    "objective.reward.regex='[a-z]'",
    "distill": f"{DECODER} {TEXT} objective=distill objective.teacher=base",
    "experts": f"{DECODER} {TEXT} model/mlp=moe model.mlp.experts=2 model.mlp.top_k=1 train.ema_decay=0.5",
    "own_part": f"{DECODER} {TEXT} --config-dir own model.attention._target_=gated.Gated",
}
LADDER = (
    f"ladder --budget 2e8 --sizes 3 run.dir=ladder {TEXT} train.batch_size=4 precision=fp32 hw=cpu hw.threads=1 "
    "model.width=4 model.layers=1 model.heads=1 model.mlp_width=4 optimizer=sgd"
).split()


def command(name):
    return [*COMMON.split(), *RECIPES[name].split()]
