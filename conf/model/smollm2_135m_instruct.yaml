# `HuggingFaceTB/SmolLM2-135M-Instruct` from the hub, with its trained weights.
defaults: [hf, _self_]
name: HuggingFaceTB/SmolLM2-135M-Instruct
