_target_: lmexp.data.HuggingFace
name: ??? # a hub name, a folder or a tokenizer.json
revision: null
trust_remote_code: false
