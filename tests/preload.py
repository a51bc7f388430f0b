"""Imported once by the server that test processes are forked from."""

import gc
import importlib

from lmexp.config import compose

for name in (
    *("torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.launcher", "torch.distributed.pipelining"),
    *("torchdata.nodes", "lmexp.commands.train", "lmexp.parallel.native.fsdp", "lmexp.run.training"),
    "torch._inductor.compile_fx",  # which each of DeepSpeed's ranks would import
):
    importlib.import_module(name)
compose(["model=tiny", "optimizer.lr=0.1", "run.dir=a/b"])  # Hydra's parsers are slow the first time
gc.freeze()  # or each fork would copy every page while collecting
