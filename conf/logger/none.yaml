# No tracker. The console and `metrics.jsonl` are always on.
