#!/usr/bin/env bash
# Quantized training against bf16.
# Arguments are passed on as overrides.
lmexp -m quantize=none,int8_mixed,bitnet seed=0,1 train.steps=100 run.dir=runs/low_bit "$@"
