# GPT-2 with a head of its own, and dropout.
defaults:
  - gpt2_124m_untied
  - _self_

dropout: 0.1
