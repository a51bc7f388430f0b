"""The same for a second server, whose commands would each spend longer on importing transformers than on their work."""

import gc
import importlib

importlib.import_module("tests.preload")
for name in ("models.auto.modeling_auto", "models.auto.tokenization_auto", "models.llama.modeling_llama"):
    importlib.import_module(f"transformers.{name}")
gc.freeze()
