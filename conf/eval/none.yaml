# No eval, not even the validation loss.
loss: null
