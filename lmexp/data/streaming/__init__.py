"""Corpora that are tokenized as they are read."""
