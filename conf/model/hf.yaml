# A Hugging Face causal model, or a folder written by `lmexp export`.
_target_: lmexp.models.hugging_face
default_tokenizer:
  name: ${..name}
  size: null
name: ??? # a hub name or a folder
revision: null # a branch, tag or commit on the hub; frozen as the commit
pretrained: true # false draws new weights
freeze_embeddings: false # the token embeddings, and with them a tied head
dropout: null # replaces every dropout rate in the model's config
trust_remote_code: false
vocab_size: null # a lower bound: the embeddings grow for added tokens
config: null # frozen as the model's config.json
wrapped: null # true runs it in transformers' own code, even where the built-in decoder computes the same
balance: auto # of a mixture of experts: row, which auto means, previous_step or none
balance_weight: null # its router_aux_loss_coef times the experts of a token
