#!/usr/bin/env bash
# A norm-free block with a learned tanh against the baseline. The idea is in ideas/dynamic_tanh.py.
# Arguments are passed on as overrides.
ideas="$(dirname "${BASH_SOURCE[0]}")/ideas"
lmexp -m --config-dir "$ideas" model/block=builtin,norm_free seed=0,1,2 train.steps=100 run.dir=runs/dynamic_tanh "$@"
