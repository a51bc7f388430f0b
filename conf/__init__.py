"""The Hydra config groups, installed as `lmexp.conf`."""
