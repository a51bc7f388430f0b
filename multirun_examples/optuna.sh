#!/usr/bin/env bash
# Let Optuna search for the rate and the momentum. Needs the `sweeps` extra.
# Arguments are passed on as overrides.
lmexp -m hydra/sweeper=optuna hydra.sweeper.n_trials=12 hydra.sweeper.n_jobs=1 \
  'optimizer.lr=tag(log,interval(0.002,0.1))' 'optimizer.momentum=interval(0.8,0.98)' \
  train.steps=100 run.dir=runs/optuna "$@"
