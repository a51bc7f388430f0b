#!/usr/bin/env bash
# Which learning rate is best, and is the gap more than seed noise?
# Arguments are passed on as overrides.
lmexp -m optimizer.lr=0.005,0.02,0.08 seed=0,1,2 train.steps=100 run.dir=runs/learning_rate "$@"
