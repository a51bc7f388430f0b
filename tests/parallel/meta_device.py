"""One rank of a large job, with the meta device for its accelerator and torch's fake group for the others."""

from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensor
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.testing._internal.distributed import fake_pg
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lmexp.hardware import Hardware
from tests.harness import FORKS

aten = torch.ops.aten
COPIES = (aten._to_copy, aten.copy_)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
SHAPED_BY_VALUES = (aten.nonzero, aten.masked_select, aten._unique2)
COLLECTIVES = {
    "all_reduce": ("allreduce_", "all_reduce"),
    "all_gather": ("_allgather_base_", "allgather_", "all_gather_into_tensor"),
    "reduce_scatter": ("_reduce_scatter_base_", "reduce_scatter_tensor"),
    "all_to_all": ("alltoall_base_", "all_to_all_single"),
    "broadcast": ("broadcast_", "broadcast"),
    "send": ("send",),
    "recv": ("recv_",),
}
KINDS = {name: kind for kind, names in COLLECTIVES.items() for name in names}


class Meta(Hardware):
    device_type = "meta"
    device = torch.device("meta")
    pins_memory = True


class MixedDevices(AssertionError):
    pass


class Watch(TorchDispatchMode):
    """Refuses what a GPU refuses, and lists what would stall it or cross the network. Every value read back is 1."""

    def __init__(self):
        super().__init__()
        self.waits, self.collectives, self.in_backward = [], Counter(), Counter()
        self.host_collectives, self.groups, self.host_products = 0, set(), 0
        self.bytes_sent = Counter()  # by the members of the group
        self.product_rows = Counter()  # by the product's columns

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if FakeTensor in types:  # DTensor works out a shape
            return operator(*args, **kwargs or {})
        if set(types) - {torch.Tensor, torch.nn.Parameter}:
            return NotImplemented  # a DTensor comes back as its local operators and collectives
        kwargs, packet = kwargs or {}, operator.overloadpacket
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        on_device = any(tensor.is_meta for tensor in tensors)
        if operator.namespace in ("c10d", "_c10d_functional") and packet.__name__ in KINDS:
            self.count_collective(KINDS[packet.__name__], args, on_device)
        if packet.__name__ == "alltoall_base_":  # the fake group fills the output from the input, which may be empty
            received, _, group, received_sizes, _, *rest = args
            args = received, received, group, received_sizes, received_sizes, *rest
        if operator.namespace == "c10d":  # torch 2.10 has no meta kernels for these
            return operator(*_on_host(args), **kwargs)
        if packet in COPIES:
            return self.copy(operator, args, kwargs)
        if packet is aten.mm:
            self.product_rows[args[1].size(1)] += len(args[0])
        if not on_device:
            self.host_products += packet in (aten.mm, aten.bmm, aten.baddbmm)
        elif packet is aten._local_scalar_dense:
            self.waits.append("item")
            return torch.ones((), dtype=args[0].dtype).item()
        elif packet in SHAPED_BY_VALUES or (packet in INDEXING and any(t.dtype == torch.bool for t in tensors[1:])):
            raise AssertionError(f"{operator} waits for the device, to learn a shape")
        elif any(tensor.ndim and not tensor.is_meta for tensor in tensors):
            raise MixedDevices(f"{operator} got tensors on {[tensor.device.type for tensor in tensors]}")
        return operator(*args, **kwargs)

    def copy(self, operator, args, kwargs):
        if operator.overloadpacket is aten.copy_:
            source, target, non_blocking = args[1], args[0].device, any(args[2:])
        else:
            source, target, non_blocking = args[0], kwargs.get("device") or args[0].device, kwargs.get("non_blocking")
        if source.device.type != target.type and not non_blocking:
            self.waits.append(f"copy to {target.type}")
        if source.is_meta and target.type == "cpu":
            args = _on_host(args)
        return operator(*args, **kwargs)

    def count_collective(self, kind, args, on_device):
        if not on_device:
            self.host_collectives += 1
            return
        boxed = next((each for each in args if isinstance(each, torch.ScriptObject)), None)
        group = _resolve_process_group(args[-1]) if boxed is None else dist.ProcessGroup.unbox(boxed)
        key = kind, tuple(dist.get_process_group_ranks(group))
        if group.size() > 1:
            self.collectives[key] += 1
            self.bytes_sent[key[1]] += _sent_in_a_ring(kind, group.size(), args)
            self.in_backward[key] += torch._C._current_graph_task_id() != -1
            self.groups.add((group.group_name, kind in ("send", "recv")))


def _sent_in_a_ring(kind, ranks, args):
    """An operator's tensors are its input, perhaps after its output."""
    size = [each.nbytes for each in tree_leaves(args) if isinstance(each, torch.Tensor)][-1]
    others = (ranks - 1) / ranks
    return size * {"all_reduce": 2 * others, "all_gather": ranks - 1, "send": 1, "recv": 0}.get(kind, others)


def _on_host(args):
    return tree_map_only(torch.Tensor, lambda each: torch.ones_like(each, device="cpu") if each.is_meta else each, args)


def apart(function, *arguments):
    """In a process of its own, since torch's caches would remember the fake groups."""
    with ProcessPoolExecutor(1, FORKS) as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def fake_job(rank, ranks, sharded=False, routed=1):
    """Yields the members of each group that is made. A rank sends `routed` tokens to each rank's experts."""
    made = []

    def new_group(ranks, real=dist.new_group, **options):
        made.append(tuple(ranks))
        return real(ranks, **options)

    def gather_regions(regions, own, group):
        """The other ranks hold copies of the matrices or, of sharded ones, other parts."""
        regions[:] = [[(slice(0, 0), slice(0, 0))] * len(own) if sharded else own] * len(regions)
        regions[group.rank()] = own

    def tolist(tensor, real=torch.Tensor.tolist):
        are_routes = tensor.is_meta and tensor.ndim == 2 and not tensor.is_floating_point()
        return real(tensor.cpu() * routed if are_routes else tensor.cpu())

    def tensor(*args, device=None, real=torch.tensor, **options):
        return real(*args, **options).to(device)

    def autocast(self, device_type, *args, real=torch.autocast.__init__, **options):
        real(self, "cpu", *args, **options)

    dist.Backend.register_backend("fake", fake_pg._create_fake_pg, extended_api=True, devices=["cpu", "meta"])
    dist.init_process_group("cpu:fake,meta:fake", store=dist.HashStore(), rank=rank, world_size=ranks)
    module = SimpleNamespace(**vars(torch.cpu) | {"current_device": lambda: None})  # streams that do nothing
    with ExitStack() as stack:
        for change in (
            patch.object(torch, "meta", module, create=True),
            patch.object(FSDPParamGroup, "_validate_no_meta_params", lambda self: None),
            patch.object(torch.cpu.Stream, "record_event", lambda self: torch.cpu.Event()),
            patch.object(torch.Tensor, "pin_memory", lambda self, device=None: self),
            patch("lmexp.optim.standard._get_fused_kernels_supported_devices", lambda: ["cpu", "meta"]),
            patch("torch.optim.optimizer._get_fused_kernels_supported_devices", lambda: ["cpu", "meta"]),
            patch.object(dist, "new_group", new_group),
            patch.object(dist.distributed_c10d, "new_group", new_group),
            patch.object(dist, "all_gather_object", gather_regions),
            # The meta device has no autocast, and these two would copy unseen by a dispatch mode.
            patch.object(torch.autocast, "__init__", autocast),
            patch.object(torch, "is_autocast_enabled", lambda device_type=None: False),
            patch.object(torch, "get_autocast_dtype", lambda device_type: torch.bfloat16),
            patch.object(torch.Tensor, "tolist", tolist),
            patch.object(torch, "tensor", tensor),
        ):
            stack.enter_context(change)
        try:
            yield made
        finally:
            dist.destroy_process_group()
