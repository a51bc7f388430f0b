#!/usr/bin/env bash
# A gate on the attention's output against the baseline. The idea is in ideas/gated_attention.py.
# Arguments are passed on as overrides.
ideas="$(dirname "${BASH_SOURCE[0]}")/ideas"
lmexp -m --config-dir "$ideas" model/attention=builtin,gated seed=0,1,2 train.steps=100 run.dir=runs/gated_attention "$@"
