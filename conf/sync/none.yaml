# Ordinary training: the ranks exchange gradients at every step.
