# For runs of a few hundred steps, in which most of the run decays.
defaults: [wsd, _self_]
decay_fraction: 0.6
