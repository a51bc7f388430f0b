# Web pages, streamed. It has no validation split.
defaults: [text, _self_]

path: HuggingFaceFW/fineweb
subset: sample-10BT # 10B GPT-2 tokens; also sample-100BT, sample-350BT and default
streaming: true
val_fraction: 0.001
seq_len: 1024
