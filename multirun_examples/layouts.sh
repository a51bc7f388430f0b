#!/usr/bin/env bash
# One experiment under five layouts: the scores agree, and only speed and memory differ.
# Arguments are passed on as overrides.
lmexp -m parallel=single,ddp,fsdp,tp,pipeline precision=fp32 train.steps=30 run.dir=runs/layouts "$@"
