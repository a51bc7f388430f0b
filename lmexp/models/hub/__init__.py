"""Hugging Face checkpoints, in and out. transformers is imported only when one is opened."""
