#!/usr/bin/env bash
# Muon against AdamW, on the same rows from the same initial weights, each at its default rate.
# Arguments are passed on as overrides.
lmexp -m optimizer=muon,adamw seed=0,1,2 train.steps=100 run.dir=runs/muon_vs_adamw "$@"
