"""A stand-in for `cuda.bindings.runtime`, stricter than a GPU: what a GPU would let pass silently is an assertion.

Fresh memory holds NaN, queued work runs only when its stream is synchronised, and every access is bounds-checked.
The structures and enums are the real ones.
"""

import ctypes
import itertools
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
from cuda.bindings import runtime as real

OK = real.cudaError_t.cudaSuccess
KINDS = real.cudaMemcpyKind
_SPACING = 2**36  # Each allocation starts at a multiple of this, so an address names its allocation.


class Gpus:
    """The simulated machine, for tests to set up and to inspect."""

    def __init__(self):
        self.names = ["Stand-in GPU", "Stand-in GPU"]
        self.capacity = 2**33
        self.capability = 8, 9
        self.allocations = {}
        self.streams = {}
        self.counts = Counter()
        """Allocations made, and bytes uploaded, downloaded and copied."""
        self.calls = {}
        """The latest arguments of each function."""
        self.runs = []
        """The profile, input shapes and addresses of each run of a plan."""
        self.thread = threading.local()
        self.serials = itertools.count(1)

    @property
    def current(self):
        return getattr(self.thread, "device", 0)

    @property
    def used(self):
        return sum(memory.size for _, memory in list(self.allocations.values()))

    def memory(self, address, size):
        device, memory = self.allocations[address - address % _SPACING]
        offset = address % _SPACING
        assert device == self.current, "memory of another device"
        assert offset + size <= memory.size, "access past the end of an allocation"
        return memory[offset : offset + size]

    def queue(self, stream, work):
        device, waiting = self.streams[int(stream)]
        assert device == self.current, "this thread has not selected the stream's device"
        waiting.append(work)
        return (OK,)


def _host(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class CudaRuntime:
    cudaError_t = real.cudaError_t
    cudaMemcpyKind = real.cudaMemcpyKind
    cudaMemcpy3DParms = real.cudaMemcpy3DParms
    cudaStreamNonBlocking = real.cudaStreamNonBlocking

    def __init__(self, gpus):
        self._gpus = gpus

    def __getattribute__(self, name):
        found = object.__getattribute__(self, name)
        if not (name.startswith("cuda") and hasattr(found, "__self__")):
            return found

        def recorded(*arguments):
            self._gpus.calls[name] = arguments
            return found(*arguments)

        return recorded

    def cudaGetDeviceCount(self):
        return (OK, len(self._gpus.names)) if self._gpus.names else (real.cudaError_t.cudaErrorNoDevice, None)

    def cudaGetDeviceProperties(self, device):
        if device >= len(self._gpus.names):
            return real.cudaError_t.cudaErrorInvalidDevice, None
        name, (major, minor) = self._gpus.names[device].encode().ljust(256, b"\0"), self._gpus.capability
        return OK, SimpleNamespace(name=name, major=major, minor=minor, totalGlobalMem=self._gpus.capacity)

    def cudaSetDevice(self, device):
        if device >= len(self._gpus.names):
            return (real.cudaError_t.cudaErrorInvalidDevice,)
        self._gpus.thread.device = device
        return (OK,)

    def cudaGetLastError(self):
        return (OK,)

    def cudaMemGetInfo(self):
        return OK, self._gpus.capacity - self._gpus.used, self._gpus.capacity

    def cudaMalloc(self, size):
        gpus = self._gpus
        if gpus.used + size > gpus.capacity:
            return real.cudaError_t.cudaErrorMemoryAllocation, None
        address = next(gpus.serials) * _SPACING
        gpus.allocations[address] = gpus.current, np.full(size, 0xFF, np.uint8)
        gpus.counts["allocations"] += 1
        return OK, address

    def cudaFree(self, devPtr):
        del self._gpus.allocations[devPtr]
        return (OK,)

    def cudaStreamCreateWithFlags(self, flags):
        handle = next(self._gpus.serials)
        self._gpus.streams[handle] = self._gpus.current, []
        return OK, real.cudaStream_t(handle)

    def cudaStreamSynchronize(self, stream):
        _, waiting = self._gpus.streams[int(stream)]
        while waiting:
            waiting.pop(0)()
        return (OK,)

    def cudaStreamDestroy(self, stream):
        _, waiting = self._gpus.streams.pop(int(stream))
        assert not waiting, "work was left on the stream"
        return (OK,)

    def cudaMemsetAsync(self, devPtr, value, count, stream):
        return self._gpus.queue(stream, lambda: self._gpus.memory(devPtr, count).fill(value))

    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        gpus = self._gpus
        direction, target, source = {
            KINDS.cudaMemcpyHostToDevice: ("uploaded", gpus.memory, _host),
            KINDS.cudaMemcpyDeviceToHost: ("downloaded", _host, gpus.memory),
        }[kind]
        gpus.counts[direction] += count
        return gpus.queue(stream, lambda: np.copyto(target(dst, count), source(src, count)))

    def cudaMemcpy3DAsync(self, p, stream):
        assert p.kind == KINDS.cudaMemcpyDeviceToDevice
        assert p.srcPtr.ptr // _SPACING != p.dstPtr.ptr // _SPACING, "the source and the destination overlap"
        source, target = self._box(p.srcPtr, p.srcPos, p.extent), self._box(p.dstPtr, p.dstPos, p.extent)
        self._gpus.counts["copied"] += p.extent.width * p.extent.height * p.extent.depth
        return self._gpus.queue(stream, lambda: np.copyto(target(), source()))

    def _box(self, pointer, place, extent):
        address, shape = pointer.ptr, (place.z + extent.depth, pointer.ysize, pointer.pitch)
        assert place.x + extent.width <= pointer.pitch
        assert place.y + extent.height <= pointer.ysize
        box = np.s_[place.z :, place.y : place.y + extent.height, place.x : place.x + extent.width]
        return lambda: self._gpus.memory(address, int(np.prod(shape))).reshape(shape)[box]


class RealGpu:
    """What the stand-in for TensorRT needs of `Gpus`, in a real GPU's memory."""

    def __init__(self):
        self.runs, self._copies = [], []

    @property
    def current(self):
        return _checked(real.cudaGetDevice())[0]

    def memory(self, address, size):
        """A copy, which goes back when the queued work is done."""
        self._copies.append((address, copy := np.empty(size, np.uint8)))
        _checked(real.cudaMemcpy(copy.ctypes.data, address, size, KINDS.cudaMemcpyDeviceToHost))
        return copy

    def queue(self, stream, work):
        _checked(real.cudaStreamSynchronize(stream))
        work()
        for address, copy in self._copies:
            _checked(real.cudaMemcpyAsync(address, copy.ctypes.data, copy.size, KINDS.cudaMemcpyHostToDevice, stream))
        _checked(real.cudaStreamSynchronize(stream))
        self._copies.clear()


def _checked(result):
    assert result[0] == OK, result[0]
    return result[1:]
