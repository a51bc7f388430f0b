_target_: lmexp.objectives.Distill
teacher: ??? # a run, a Hugging Face folder or a hub name, with the same tokenizer
weight: 0.5 # of the KL divergence; the rest is cross-entropy
temperature: 1.0
direction: forward # KL(teacher || student); or reverse
