"""Importing this adds the torch device `strict`, which computes on the CPU under an accelerator's rules.

As on CUDA, an operation may not mix its tensors with the CPU's, bar copies, indices and scalars. As on MPS, it has no
float64. It becomes torch's accelerator for good, so it needs a process of its own.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("strict")
torch.__future__.set_overwrite_module_params_on_conversion(True)
aten = torch.ops.aten
TAKE_INDICES = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}


def must_be_on_device(op, args, kwargs):
    if op is aten.copy_.default:
        return []
    operands = [args[0], args[2:]] if op in TAKE_INDICES else [args, kwargs]
    written = args[0] if op._schema.is_mutable else None
    return [x for x in tree_leaves(operands) if torch.is_tensor(x) and (x.ndim or x is written)]


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("this device has no float64")
        wrapper = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device="strict:0"
        )
        wrapper.on_cpu = values
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if any(x.is_cpu for x in must_be_on_device(op, args, kwargs)):
            raise RuntimeError(f"{op} mixes devices")
        if kwargs.get("non_blocking") or op is aten.copy_.default and args[2:] == (True,):
            raise RuntimeError(f"{op} does not wait, so its source may be freed first")
        to_cpu = str(kwargs.pop("device", None)) == "cpu"
        plain_args, plain_kwargs = tree_map_only(cls, lambda x: x.on_cpu, (args, kwargs))
        result = op(*plain_args, **plain_kwargs)
        if op._schema.is_mutable and op._schema.returns:
            return kwargs.get("out", args[0])
        return result if to_cpu else tree_map_only(torch.Tensor, cls, result)

    def __format__(self, spec):
        return format(self.on_cpu.detach(), spec)

    def tolist(self):
        return self.on_cpu.tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("a tensor on a device is no NumPy array")
        return self.on_cpu.detach().numpy().copy()

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __reduce_ex__(self, protocol):
        return torch._utils._rebuild_device_tensor_from_cpu_tensor, (self.on_cpu.clone(), self.dtype, "strict:0", False)


def allocator(op):
    return lambda *args, **kwargs: OnDevice(op(*args, **kwargs | {"device": "cpu"}))


library = torch.library.Library("aten", "IMPL")
for op in aten.empty.memory_format, aten.empty_strided.default:
    library.impl(op, allocator(op), "PrivateUse1")


def copy_from(source, target, non_blocking=False):
    """`new_tensor` comes this way, past __torch_dispatch__."""
    target.on_cpu.copy_(source)
    return target


library.impl(aten._copy_from.default, copy_from, "PrivateUse1")
