"""The options of the `data` group, other than chat."""
