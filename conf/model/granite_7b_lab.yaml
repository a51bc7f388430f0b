# `instructlab/granite-7b-lab` from the hub, with its trained weights.
defaults: [hf, _self_]
name: instructlab/granite-7b-lab
