"""Language-model experiments: the config is the experiment, the layout is only how it runs."""
