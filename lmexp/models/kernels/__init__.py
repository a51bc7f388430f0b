"""Attention, the loss and smaller operations, each in the form that is quickest on its device."""
