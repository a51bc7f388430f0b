# A Hugging Face causal model, or a folder written by `lmexp export`.
_target_: lmexp.models.hugging_face
default_tokenizer:
  name: ${..name}
  size: null
name: ??? # a hub name or a folder
revision: null # the branch, tag or commit on the hub. The run stores the commit
pretrained: true # load the model's weights. `false` draws new weights
freeze_embeddings: false # do not train the token embeddings, nor a head that is tied to them
dropout: null # replaces every dropout rate in the model's config
trust_remote_code: false # allow the Python files in the model's repository to run
vocab_size: null # the least number of rows in the embedding table. The table also grows for added tokens
config: null # the model's `config.json`. lmexp fills this key in, so that the run stores it
wrapped: null # `true` runs the model in transformers' own code, even where the built-in decoder computes the same
balance: auto # how a mixture of experts keeps its load even: `row`, `previous_step` or `none`. `auto` is `row`
balance_weight: null # the weight of the balancing loss. `null` is the model's `router_aux_loss_coef` times its experts for each token
