# Muon for the matrices inside the blocks, and AdamW for the embeddings, head, norms and biases.
_target_: lmexp.optim.Muon
lr: 0.02 # Muon's peak learning rate
momentum: 0.95 # the decay of the gradient's moving average
weight_decay: 0.0 # the weight decay of the matrices that Muon trains
nesterov: true # use Nesterov momentum
iterations: 5 # the Newton-Schulz iterations that orthogonalise each update
coefficients: jordan # the polynomials of those iterations: `jordan` or `polar_express`
neuron_beta: null # turns on NorMuon, which evens out the neurons' updates by a moving mean of their squares. This is the mean's decay, such as 0.9
cautious_decay: false # decay a weight only where its update also moves it towards zero
adamw:
  lr: 3.0e-3 # the peak learning rate of the parameters that AdamW trains
  betas: [0.9, 0.95] # the decays of AdamW's two moving averages
  eps: 1.0e-8 # the term added to the denominator of AdamW's update
  weight_decay: 0.0 # the weight decay of the parameters that AdamW trains
