"""Give a model its weights under a low-bit mode, and watch the products that it computes."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lmexp.models import starting_weights
from lmexp.parallel.materialise import materialise_shards

CPU = torch.device("cpu")


def filled(model, mode=None):
    if mode:
        mode.apply(model)
    materialise_shards(model, dict(model.named_parameters()), CPU, starting_weights(model, seed=0), None)
    return model


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.int8, self.float_shapes = 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.int8 += func is torch.ops.aten._int_mm.default
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.float_shapes.append({*args[-2].shape, *args[-1].shape})
        return func(*args, **kwargs or {})
