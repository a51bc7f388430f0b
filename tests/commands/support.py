"""A text, and a run on it that saves twice."""

TEXT = "".join(f"{number} times two is {2 * number}.\n" for number in range(60))
TINY = [
    *("model.width=32", "model.layers=2", "model.heads=2", "data=text", "data.seq_len=16", "data.val_fraction=0.1"),
    *("train.steps=4", "train.batch_size=4", "checkpoint.every=2", "precision=fp32", "run.sample_tokens=0"),
]
