"""Reducing, scaling and clipping gradients that are spread over ranks."""
