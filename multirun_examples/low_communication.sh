#!/usr/bin/env bash
# What do DiLoCo and SPARTA cost in loss? Add --metric sync/bytes to `lmexp compare` for what they save.
# Arguments are passed on as overrides.
common=(parallel=ddp hw.devices=2 train.steps=100 run.dir=runs/low_communication)
lmexp -m sync=none,sparta seed=0,1 "${common[@]}" "$@" &&
  lmexp -m sync=diloco sync.diloco.every=10,50 seed=0,1 "${common[@]}" "$@"
