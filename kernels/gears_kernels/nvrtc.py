"""Compiles `csrc/` on first use and launches it. NVRTC comes with torch's CUDA wheels, so no toolkit is needed."""

import ctypes
import functools
import hashlib
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gears_kernels.rehearsal import deferred

CLUSTER = 2
"""Blocks that share their loads. Alone, 8-bit attention is 11% slower. In fours, 12 multiprocessors of an H100 idle."""


def _checked(status: Any, *values: Any) -> Any:
    if int(status):
        raise RuntimeError(f"CUDA call failed: {status.name}")
    return values[0] if len(values) == 1 else values


def require_hopper(x: Tensor) -> None:
    if not (x.is_cuda and torch.cuda.get_device_capability(x.device) == (9, 0) and x.element_size() == 2):
        raise NotImplementedError("it needs a Hopper GPU and 16-bit values")


def aligned(x: Tensor) -> Tensor:
    """`x` or a copy, with the address and strides in whole 16-byte units that the copy engine needs."""
    offsets = (x.data_ptr(), *(stride * x.element_size() for stride in x.stride()[:-1]))
    usable = x.stride(-1) == 1 and all(offset and offset % 16 == 0 for offset in offsets)
    return x if usable else x.new_empty(x.shape).copy_(x)


def _sources() -> dict[str, bytes]:
    files = resources.files("gears_kernels.csrc").iterdir()
    return {path.name: path.read_bytes() for path in files if path.name.endswith((".cu", ".cuh"))}


def compile_cubin(file: str, defines: Mapping[str, int]) -> tuple[bytes, str]:
    """Machine code for sm_90a, and the compiler's report."""
    from cuda.bindings import nvrtc

    defines, headers = {"CLUSTER": CLUSTER, **defines}, {name.encode(): text for name, text in _sources().items()}
    source = headers.pop(file.encode())
    program = _checked(*nvrtc.nvrtcCreateProgram(source, file.encode(), len(headers), [*headers.values()], [*headers]))
    try:
        flags = ["-arch=sm_90a", "-std=c++17", "--ptxas-options=-v", *(f"-D{n}={int(v)}" for n, v in defines.items())]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        report = bytearray(_checked(*nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(*nvrtc.nvrtcGetProgramLog(program, report))
        if int(status):
            raise RuntimeError(f"{file} does not compile: {report.decode()}")
        cubin = bytearray(_checked(*nvrtc.nvrtcGetCUBINSize(program)))
        _checked(*nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin), report.decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(file: str, defines: Mapping[str, int]) -> bytes:
    """Kept in Triton's cache, which is safe between processes, behind a checksum that shows a damaged entry."""
    from cuda.bindings import nvrtc
    from triton.runtime.cache import get_cache_manager

    identity = repr((file, sorted(defines.items()), sorted(_sources().items()), nvrtc.nvrtcVersion()[1:]))
    cache = get_cache_manager(hashlib.sha256(identity.encode()).hexdigest())
    entry = Path(path).read_bytes() if (path := cache.get_file("kernel.checked")) else b""
    if entry[:32] != hashlib.sha256(entry[32:]).digest():
        cubin, _ = compile_cubin(file, defines)
        cache.put(entry := hashlib.sha256(cubin).digest() + cubin, "kernel.checked")
    return entry[32:]


@functools.cache
def _load(name: str, defines: tuple[tuple[str, int], ...], shared_bytes: int, device: int) -> Any:
    """A kernel on the current device, whose index is `device`."""
    from cuda.bindings import driver

    module = _checked(*driver.cuModuleLoadData(cached_cubin(f"{name}.cu", dict(defines))))
    function = _checked(*driver.cuModuleGetFunction(module, name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(*driver.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


def persistent_grid(clusters: int) -> tuple[int, int, int]:
    """For a kernel that has work for `clusters`, and keeps one block on each multiprocessor."""
    return min(clusters, torch.cuda.get_device_properties().multi_processor_count // CLUSTER) * CLUSTER, 1, 1


def addresses(*tensors: Tensor | None) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def structure(pointers: str, **others: str) -> type[ctypes.Structure]:
    """A kernel's parameter struct: the names of its pointers, then of its other fields by their ctypes type."""
    kinds = {"void_p": pointers, **others}.items()
    fields = [(name, getattr(ctypes, f"c_{kind}")) for kind, names in kinds for name in names.split()]
    return type("Problem", (ctypes.Structure,), {"_fields_": fields})


def launch(
    name: str, defines: Mapping[str, int], grid: tuple[int, int, int], threads: int, shared_bytes: int, *arguments: Any
) -> None:
    """Launch `name` of `name`.cu on torch's current stream. Each argument is a `structure` or a tensor map."""
    from cuda.bindings import driver

    kernel = name, tuple(defines.items()), shared_bytes, torch.cuda.current_device()
    if deferred(kernel, lambda: _load(*kernel)):
        return
    function = _load(*kernel)
    places = [ctypes.addressof(a) if isinstance(a, ctypes.Structure) else a.getPtr() for a in arguments]
    table, stream = (ctypes.c_void_p * len(places))(*places), torch.cuda.current_stream().cuda_stream
    _checked(*driver.cuLaunchKernel(function, *grid, threads, 1, 1, shared_bytes, stream, ctypes.addressof(table), 0))


def tensor_map(tensor: Tensor, box: Sequence[int]) -> Any:
    """Lets the copy engine move boxes of `tensor`'s last dimensions, swizzled by their width and padded with zeros."""
    from cuda.bindings import driver

    tensor, size = tensor[(None,) * (5 - tensor.ndim)], tensor.element_size()
    name = {torch.bfloat16: "BFLOAT16", torch.float16: "FLOAT16"}.get(tensor.dtype, "UINT8")
    kind = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{name}")
    extents = [*reversed(box), *[1] * (tensor.ndim - len(box))]
    return _checked(
        *driver.cuTensorMapEncodeTiled(
            kind,
            tensor.ndim,
            tensor.data_ptr(),
            [driver.cuuint64_t(length) for length in reversed(tensor.shape)],
            [driver.cuuint64_t(stride * size) for stride in reversed(tensor.stride()[:-1])],
            [driver.cuuint32_t(extent) for extent in extents],
            [driver.cuuint32_t(1)] * tensor.ndim,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{box[-1] * size}B"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
