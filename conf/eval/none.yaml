loss: null
