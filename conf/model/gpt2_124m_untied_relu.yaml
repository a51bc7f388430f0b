# GPT-2 with a head of its own, and ReLU.
defaults:
  - gpt2_124m_untied
  - _self_

activation: relu
