"""Compiles `csrc/` on first use and launches it.

NVRTC comes with torch's CUDA wheels, so no toolkit is needed.
"""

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
"""Blocks that share their loads, unless `clusters` chooses more.

Alone, 8-bit attention is 11% slower.
"""
WARPGROUP = 128
"""Threads that issue a matrix product together."""
SWIZZLE_BYTES = 128
"""The widest line of a box that the copy engine (TMA) can swizzle."""
BARRIER_BYTES = 16
"""The two barriers, "full" and "empty", of each slot in `csrc/ring.cuh`."""

_MAP_DIMENSIONS = 5
"""`csrc/` addresses every tensor map with this many coordinates."""
_CACHE_FILE = "kernel.checked"
_CHECKSUM_BYTES = 32


class Parameters(ctypes.Structure):
    """The base of a kernel's parameter struct, whose `_fields_` follow the struct in its source.

    Each subclass has empty `__slots__` too. Otherwise ctypes would ignore a misspelt field.
    """

    __slots__ = ()


def require_hopper(x: Tensor) -> None:
    on_hopper = x.is_cuda and torch.cuda.get_device_capability(x.device) == (9, 0)
    if not (on_hopper and x.element_size() == 2):
        raise NotImplementedError("it needs a Hopper GPU and 16-bit values")


def aligned(x: Tensor) -> Tensor:
    """`x` or a copy, with the address and strides in whole 16-byte units that the copy engine needs."""
    stride_bytes = [stride * x.element_size() for stride in x.stride()[:-1]]
    offsets = [x.data_ptr(), *stride_bytes]
    in_whole_units = all(offset != 0 and offset % 16 == 0 for offset in offsets)
    if x.stride(-1) == 1 and in_whole_units:
        return x
    return x.new_empty(x.shape).copy_(x)


def address(tensor: Tensor | None) -> int | None:
    """For a pointer in `Parameters`. The caller has to keep `tensor` alive until the launch."""
    return None if tensor is None else tensor.data_ptr()


def compile_cubin(file: str, defines: Mapping[str, int]) -> tuple[bytes, str]:
    """Machine code for sm_90a, and the compiler's report."""
    from cuda.bindings import nvrtc

    flags = [b"-arch=sm_90a", b"-std=c++17", b"--ptxas-options=-v"]
    in_pairs = {"CLUSTER": CLUSTER, "ACROSS": 1, "WIDEST_DOWN": CLUSTER, "WIDEST_ACROSS": 1}
    for name, value in {**in_pairs, **defines}.items():
        flags.append(f"-D{name}={int(value)}".encode())

    headers = _sources()
    source = headers.pop(file)
    header_texts = list(headers.values())
    header_names = [name.encode() for name in headers]
    program = _checked(nvrtc.nvrtcCreateProgram(source, file.encode(), len(headers), header_texts, header_names))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        report = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, report))
        if int(status):
            raise RuntimeError(f"{file} does not compile: {report.decode()}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin), report.decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(file: str, defines: Mapping[str, int]) -> bytes:
    """Machine code from Triton's cache, which is safe between processes.

    An entry starts with a checksum, so that a damaged one is compiled again.
    """
    from cuda.bindings import nvrtc
    from triton.runtime.cache import get_cache_manager

    compiler_version = nvrtc.nvrtcVersion()[1:]
    identity = repr((file, sorted(defines.items()), sorted(_sources().items()), compiler_version))
    cache = get_cache_manager(hashlib.sha256(identity.encode()).hexdigest())

    path = cache.get_file(_CACHE_FILE)
    if path:
        entry = Path(path).read_bytes()
        cubin = entry[_CHECKSUM_BYTES:]
        if entry[:_CHECKSUM_BYTES] == hashlib.sha256(cubin).digest():
            return cubin

    cubin, _ = compile_cubin(file, defines)
    cache.put(hashlib.sha256(cubin).digest() + cubin, _CACHE_FILE)
    return cubin


def launch(
    name: str,
    defines: Mapping[str, int],
    grid: tuple[int, int, int],
    threads: int,
    shared_bytes: int,
    arguments: Sequence[Any] = (),
    beside_last: bool = False,
) -> None:
    """Launch `name` of `name`.cu on torch's current stream.

    Each argument is a `Parameters` or a tensor map. With `beside_last`, it starts as soon as the
    kernel before it allows.
    """
    from cuda.bindings import driver

    variant = (name, tuple(defines.items()), shared_bytes, torch.cuda.current_device())
    if deferred(variant, lambda: _load(*variant)):
        return
    function = _load(*variant)

    # The driver takes the address of an array, which holds the address of each argument.
    addresses = [_host_address(argument) for argument in arguments]
    table = (ctypes.c_void_p * len(addresses))(*addresses)
    config = _launch_config(grid, threads, shared_bytes)
    config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
    if beside_last:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs = [attribute]
        config.numAttrs = 1
    _checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(table), 0))


def resident_clusters(name: str, defines: Mapping[str, int], threads: int, shared_bytes: int) -> int:
    """How many of the kernel's clusters the current device can run at once."""
    from cuda.bindings import driver

    function = _load(name, tuple(defines.items()), shared_bytes, torch.cuda.current_device())
    config = _launch_config((defines["CLUSTER"], 1, 1), threads, shared_bytes)
    return _checked(driver.cuOccupancyMaxActiveClusters(function, config))


def _launch_config(grid: tuple[int, int, int], threads: int, shared_bytes: int) -> Any:
    from cuda.bindings import driver

    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    return config


def tensor_map(tensor: Tensor, box: Sequence[int]) -> Any:
    """Lets the copy engine move boxes of `tensor`'s last dimensions.

    They are swizzled by their width and padded with zeros. The map does not keep `tensor` alive.
    """
    from cuda.bindings import driver

    element_bytes = tensor.element_size()
    while tensor.ndim < _MAP_DIMENSIONS:
        tensor = tensor.unsqueeze(0)
    type_name = {torch.bfloat16: "BFLOAT16", torch.float16: "FLOAT16"}.get(tensor.dtype, "UINT8")
    data_type = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{type_name}")
    line_bytes = box[-1] * element_bytes
    swizzle = getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{line_bytes}B")

    # The driver lists dimensions from the innermost, and leaves that one's stride out.
    lengths = reversed(tensor.shape)
    strides = reversed(tensor.stride()[:-1])
    box_lengths = list(reversed(box)) + [1] * (tensor.ndim - len(box))
    element_steps = [1] * tensor.ndim
    encoded = driver.cuTensorMapEncodeTiled(
        data_type,
        tensor.ndim,
        tensor.data_ptr(),
        [driver.cuuint64_t(length) for length in lengths],
        [driver.cuuint64_t(stride * element_bytes) for stride in strides],
        [driver.cuuint32_t(length) for length in box_lengths],
        [driver.cuuint32_t(step) for step in element_steps],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        swizzle,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return _checked(encoded)


@functools.cache
def _load(name: str, defines: tuple[tuple[str, int], ...], shared_bytes: int, device: int) -> Any:
    """A kernel on the current device, whose index is `device`."""
    from cuda.bindings import driver

    cubin = cached_cubin(f"{name}.cu", dict(defines))
    module = _checked(driver.cuModuleLoadData(cubin))
    function = _checked(driver.cuModuleGetFunction(module, name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


def _sources() -> dict[str, bytes]:
    files = resources.files("gears_kernels.csrc").iterdir()
    return {path.name: path.read_bytes() for path in files if path.name.endswith((".cu", ".cuh"))}


def _host_address(argument: Any) -> int:
    if isinstance(argument, Parameters):
        return ctypes.addressof(argument)
    return argument.getPtr()


def _checked(returned: tuple[Any, ...]) -> Any:
    """The value from a call of `cuda.bindings`, each of which returns its status first."""
    status = returned[0]
    if int(status):
        raise RuntimeError(f"CUDA call failed: {status.name}")
    values = returned[1:]
    return values[0] if len(values) == 1 else values
