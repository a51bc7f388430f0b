"""Gradients that are spread over ranks: their all-reduce, the loss scale, and unused parameters."""
