# A Hugging Face tokenizer.
_target_: lmexp.data.HuggingFace
name: ??? # a hub name, a folder or a `tokenizer.json`
revision: null # the branch, tag or commit on the hub
trust_remote_code: false # allow the Python files in the tokenizer's repository to run
