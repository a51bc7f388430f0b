#!/usr/bin/env bash
# A Slurm job of two ranks for each seed. A preempted job saves, is requeued, and goes on in its folder.
# Needs the `sweeps` extra. LAUNCHER=submitit_local tries it on this machine.
# On a cluster, add hydra.launcher.partition=..., hydra.launcher.nodes=... and hydra.launcher.gpus_per_node=2.
# Arguments are passed on as overrides.
lmexp -m hydra/launcher="${LAUNCHER:-submitit_slurm}" hydra.launcher.tasks_per_node=2 hydra.launcher.timeout_min=60 \
  parallel=fsdp seed=0,1 train.steps=100 run.dir=runs/slurm "$@"
