# Distillation: the model learns a teacher's distribution over the next token.
_target_: lmexp.objectives.Distill
teacher: ??? # a run, a Hugging Face folder or a hub model, with the same tokenizer as the student
weight: 0.5 # the weight of the KL divergence in the loss. Cross-entropy gets the rest
temperature: 1.0 # both models' logits are divided by this, and the KL divergence is multiplied by its square
direction: forward # `forward` is KL(teacher, student), and `reverse` is KL(student, teacher). With `on_policy`, the default is `reverse`
on_policy: false # teach the student on its own replies to `data=prompts`, by the KL divergence alone
max_new_tokens: 256 # the most tokens of an on-policy reply
