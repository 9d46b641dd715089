"""A pretend GPU: tensors that say "cuda:0", do not mix with the CPU's, and refuse `.numpy()`.

Within `Gpu()`, asking for the device "cuda" works too. `torch.cuda` is not imitated, nor are streams or memory.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA = torch.device("cuda", 0)
_PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_SYNCS = {"item", "tolist", "cpu", "nonzero", "masked_select", "unique", "__bool__", "__int__", "__float__"}
_INDEXING = {"__getitem__", "__setitem__"}


class OnGpu(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        return _call(function, arguments, options)


class Gpu(torch.overrides.TorchFunctionMode):
    """While a CUDA graph is captured, nothing may wait for a value from the GPU."""

    def __init__(self, capturing=False):
        super().__init__()
        self._capturing = capturing

    def __torch_function__(self, function, types, arguments=(), options=None):
        return _call(function, arguments, options, self._capturing)


def plain():
    """For the stand-in's own arithmetic."""
    return torch._C.DisableTorchFunction()


def to_gpu(values):
    with plain():
        return tree_map_only(torch.Tensor, lambda tensor: tensor.as_subclass(OnGpu), values)


def to_host(values):
    with plain():
        return tree_map_only(OnGpu, lambda tensor: tensor.as_subclass(torch.Tensor), values)


def _call(function, arguments, options, capturing=False):
    name, options = getattr(function, "__name__", ""), dict(options or {})
    with plain():
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
        on_gpu = any(isinstance(tensor, OnGpu) for tensor in tensors)
        if on_gpu and name == "__get__" and function.__self__.__name__ in _PROPERTIES:
            return _PROPERTIES[function.__self__.__name__]
        if on_gpu and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        masked = name == "__getitem__" and any(tensor.dtype == torch.bool for tensor in tensors[1:])
        if on_gpu and capturing and (name in _SYNCS or masked or (name == "where" and len(arguments) == 1)):
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if name in ("cpu", "cuda", "pin_memory"):
            return (to_gpu if name == "cuda" else to_host)(arguments[0])
        if name in ("to", "type_as"):
            target = arguments[1] if len(arguments) > 1 else None
            if isinstance(target, torch.Tensor):
                on_gpu = isinstance(target, OnGpu)
            elif isinstance(target, str | torch.device):
                on_gpu, arguments = torch.device(target).type == "cuda", (arguments[0], "cpu", *arguments[2:])
        elif name == "copy_":
            on_gpu = isinstance(arguments[0], OnGpu)
        elif on_gpu:
            # A GPU tensor may be indexed from the CPU, and a CPU scalar goes with anything.
            strays = tensors[:1] if name in _INDEXING else tensors
            if any(not isinstance(tensor, OnGpu) and tensor.ndim for tensor in strays):
                raise RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu!")
        if options.get("device") is not None and torch.device(options["device"]).type != "meta":
            on_gpu, options["device"] = torch.device(options["device"]).type == "cuda", "cpu"
        options.pop("pin_memory", None)
        result = function(*arguments, **options)
        if not any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)):
            return result
        return (to_gpu if on_gpu else to_host)(result)
