"""Puts a checkpoint's tensors on the device, on several threads, and into a module that was built without any."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch
from torch import Tensor

from gears_engine.weights import staging
from gears_engine.weights.tensors import Weights, require_fit

Change = Callable[[str, Tensor], Tensor]
"""Sees a tensor by its name, on the device, before it is rounded."""

_WORTH_A_THREAD_BYTES = 2**20

_builds_without_weights = ContextVar("builds_without_weights", default=False)
_merging = threading.Lock()
"""A merge holds several fp32 copies of a weight, so only one runs at a time."""


def _drop_values(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter | None:
    if not _builds_without_weights.get() or parameter.is_meta:
        return None
    return torch.nn.Parameter(parameter.to("meta"), requires_grad=parameter.requires_grad)


# torch's annotation leaves out that a hook may return a replacement, which its documentation allows.
torch.nn.modules.module.register_module_parameter_registration_hook(_drop_values)  # type: ignore[arg-type]


@contextmanager
def without_weights() -> Iterator[None]:
    """Modules that this thread builds inside get their buffers, but only the shapes of their parameters.

    accelerate's `init_empty_weights` does that for all threads, and would empty a model that another one is loading.
    """
    before = _builds_without_weights.set(True)
    try:
        yield
    finally:
        _builds_without_weights.reset(before)


@contextmanager
def loading_threads() -> Iterator[Executor]:
    """After an error, what has not begun is dropped."""
    threads = ThreadPoolExecutor(staging.THREADS, thread_name_prefix="gears-load")
    try:
        yield threads
    finally:
        threads.shutdown(cancel_futures=True)


class Loader:
    """Loads one module. Its large tensors can be on their way before the module's class has been imported."""

    def __init__(
        self,
        weights: Weights,
        *,
        device: torch.device,
        dtype: torch.dtype,
        change: Change | None = None,
        on_host: tuple[str, ...] = (),
        as_stored: tuple[str, ...] = (),
    ) -> None:
        """Tensors whose names start with one of `on_host` stay in host memory.

        Those that start with one of `as_stored` also keep their type, and so stay mapped from their files.
        """
        self._weights = weights
        self._device = device
        self._dtype = dtype
        self._change = change
        self._on_host = (*on_host, *as_stored)
        self._as_stored = as_stored
        self._started: dict[str, Future[Tensor]] = {}

    def start(self, threads: Executor) -> None:
        """On a CPU there is no bus to keep busy, and nothing starts."""
        if self._device.type != "cuda":
            return
        stream = torch.cuda.current_stream(self._device)

        def load(name: str) -> Tensor:
            with torch.cuda.stream(stream):
                return self._load(name, self._dtype)

        for name, tensor in self._weights.stored.items():
            if tensor.nbytes >= _WORTH_A_THREAD_BYTES:
                self._started[name] = threads.submit(load, name)

    def fill(
        self, module: torch.nn.Module, keep_fp32: Collection[str] = (), copies: Mapping[str, str] | None = None
    ) -> None:
        """Ready `module` for inference. `copies` gives further names for tensors, with the name that each is under."""
        arrived = {name: future.result() for name, future in self._started.items()}
        self._started.clear()
        state = {}
        for name in self._weights.stored:
            dtype = dtype_of(name, self._dtype, keep_fp32)
            early = arrived.pop(name, None)
            # A few tensors turn out to stay in fp32, which was not known when they set out.
            state[name] = early if early is not None and dtype == self._dtype else self._load(name, dtype)
        state |= {name: state[original] for name, original in (copies or {}).items()}

        module.load_state_dict(state, assign=True)
        move_buffers(module, self._device)
        module.eval().requires_grad_(False)
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()  # The weights will be read on another stream.

    def _load(self, name: str, dtype: torch.dtype) -> Tensor:
        tensor = self._weights.stored[name]
        place = torch.device("cpu") if name.startswith(self._on_host) else self._device
        is_scaled = name in self._weights.scales
        if name.startswith(self._as_stored) and not is_scaled:
            return tensor
        if not self._change and not is_scaled:
            return staging.to_device(tensor, place).to(dtype)

        # An fp8 weight crosses the bus while it is a quarter of the size.
        tensor = staging.to_device(tensor, self._device)
        with _merging:
            tensor = self._weights.scaled(name, tensor)
            if self._change:
                tensor = self._change(name, tensor)
            tensor = tensor.to(dtype)
        return tensor.to(place)


def dtype_of(name: str, dtype: torch.dtype, keep_fp32: Collection[str]) -> torch.dtype:
    """A tensor stays in fp32 if one of the dotted parts of its name is in `keep_fp32`."""
    return torch.float32 if any(part in keep_fp32 for part in name.split(".")) else dtype


def load_strict(
    module: torch.nn.Module,
    tensors: Mapping[str, Tensor],
    source: Path,
    device: torch.device,
    dtype: torch.dtype,
    keep_fp32: Collection[str] = (),
    on_host: tuple[str, ...] = (),
) -> None:
    """Fill a module that was built `without_weights`. Every tensor must find its place, and every place a tensor."""
    weights = tensors if isinstance(tensors, Weights) else Weights(tensors)
    require_fit(module, weights, source)
    loader = Loader(weights, device=device, dtype=dtype, on_host=on_host)
    with loading_threads() as threads:
        loader.start(threads)
        loader.fill(module, keep_fp32)


def move_buffers(module: torch.nn.Module, device: torch.device) -> None:
    """`module.to` would move the parameters too."""
    for owner in module.modules():
        for name, buffer in list(owner.named_buffers(recurse=False)):
            setattr(owner, name, buffer.to(device))
