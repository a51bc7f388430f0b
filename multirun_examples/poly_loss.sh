#!/usr/bin/env bash
# PolyLoss against the baseline. The idea is in ideas/poly_loss.py.
# Arguments are passed on as overrides.
ideas="$(dirname "${BASH_SOURCE[0]}")/ideas"
lmexp -m --config-dir "$ideas" objective=cross_entropy,poly seed=0,1,2 train.steps=100 run.dir=runs/poly_loss "$@"
