"""The commands that made the stored runs, from the folder that holds their inputs."""

import hashlib

from safetensors.torch import load_file

PAUSE = 2
COMMON = "train.steps=4 train.batch_size=4 precision=fp32 hw=cpu hw.threads=1 run.sample_tokens=0 eval.loss.limit=4"
DECODER = "model.width=8 model.layers=2 model.heads=2 model.kv_heads=1 model.mlp_width=8"
TEXT = "data=text data.path=tides.jsonl data.seq_len=16"
HUB_MODEL, HUB_MIXTURE = "example/tiny-opt", "example/tiny-mixtral"
RECIPES = {
    "native": f"{DECODER} {TEXT} tokenizer=chars",
    "sharded_stream": f"{DECODER} {TEXT} data.streaming=true data.shards=2 data.shuffle_buffer=5 optimizer=adamw "
    "parallel=fsdp",
    "sync": f"{DECODER} {TEXT} tokenizer=chars optimizer=sgd sync=[diloco,sparta] sync.diloco.every=3 "
    "sync.sparta.delay=1",
    "chat": f"{DECODER} data=chat data.path=chats.jsonl data.seq_len=96 optimizer=adamw",
    "wrapped": f"model=hf model.name={HUB_MODEL} tokenizer=bytes {TEXT} optimizer=adamw",
    # The built-in decoder has since learnt this family.
    "wrapped_experts": f"model=hf model.name={HUB_MIXTURE} tokenizer=bytes {TEXT} optimizer=sgd",
}
OWN_FUNCTION = f"{COMMON} {TEXT} tokenizer=chars optimizer=sgd --config-dir own model=mine".split()
# Its file masks a reply with `train: false`, which the first release did not read.
MASKED_CHAT = f"{COMMON} {DECODER} data=chat data.path=masked.jsonl data.seq_len=128 optimizer=sgd".split()
SWEEP = ["-m", *f"{COMMON} {RECIPES['native']} optimizer=sgd seed=0,1 run.dir=sweep".split()]


def command(name):
    return [*COMMON.split(), *RECIPES[name].split()]


def environment(folder):
    """The token cache and the hub's cache are stored too."""
    return {"LMEXP_CACHE": str(folder / "cache"), "HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}


def digest_of_export(folder):
    tensors = sorted(load_file(folder / "model.safetensors").items())
    return hashlib.sha256(b"".join(name.encode() + tensor.numpy().tobytes() for name, tensor in tensors)).hexdigest()
