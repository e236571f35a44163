"""Compiles `csrc/` on first use and launches it. NVRTC comes with torch's CUDA wheels, so no toolkit is needed."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import torch
from torch import Tensor


def _checked(status: Any, *values: Any) -> Any:
    if int(status):
        raise RuntimeError(f"CUDA call failed: {status.name}")
    return values[0] if len(values) == 1 else values


def compile_cubin(file: str, defines: Mapping[str, int]) -> tuple[bytes, str]:
    """Machine code for sm_90a, and the compiler's report."""
    from cuda.bindings import nvrtc

    folder = resources.files("gears_kernels.csrc")
    headers = {path.name.encode(): path.read_bytes() for path in folder.iterdir() if path.name.endswith(".cuh")}
    source = (folder / file).read_bytes()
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


@functools.cache
def load(file: str, name: str, shared_bytes: int, device: int, **defines: int) -> Any:
    """A kernel on the current device, whose index is `device`. Compiling takes about a second, so no file caches it."""
    from cuda.bindings import driver

    module = _checked(*driver.cuModuleLoadData(compile_cubin(file, defines)[0]))
    function = _checked(*driver.cuModuleGetFunction(module, name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(*driver.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


def launch(function: Any, blocks: int, threads: int, shared_bytes: int, *arguments: Any) -> None:
    """Launch on torch's current stream. Each argument is a ctypes structure or a tensor map."""
    from cuda.bindings import driver

    addresses = [ctypes.addressof(a) if isinstance(a, ctypes.Structure) else a.getPtr() for a in arguments]
    table, stream = (ctypes.c_void_p * len(addresses))(*addresses), torch.cuda.current_stream().cuda_stream
    grid_and_block = blocks, 1, 1, threads, 1, 1
    _checked(*driver.cuLaunchKernel(function, *grid_and_block, shared_bytes, stream, ctypes.addressof(table), 0))


def tensor_map(tensor: Tensor, box: Sequence[int]) -> Any:
    """Lets the copy engine read boxes of `tensor`'s last dimensions, swizzled by their width and padded with zeros."""
    from cuda.bindings import driver

    size = tensor.element_size()
    kind = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}")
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
