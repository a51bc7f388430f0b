# @package _global_
# A small new model learns from a teacher, whose tokenizer it takes. Choose your own objective.teacher, model and data.
defaults:
  - override /objective: distill

objective:
  teacher: HuggingFaceTB/SmolLM2-135M-Instruct
