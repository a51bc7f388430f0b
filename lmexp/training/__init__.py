"""The training loop, and what it does between steps: metrics, checkpoints, and stopping together."""
