defaults: [hf, _self_]
name: instructlab/granite-7b-lab
