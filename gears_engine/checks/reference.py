"""A checkpoint's files, run by diffusers' and transformers' own modules within the memory that is free."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from gears_engine.checks.comparison import Expected, Outputs
from gears_engine.checks.streamed import StoredWeights, StreamedModule
from gears_engine.models.model_files import ModelFiles
from gears_engine.models.spec import ModelSpec
from gears_engine.models.stock import Stock
from gears_engine.weights import checkpoint, memory

_KEPT_SHARE = 0.6
"""Of the free memory, what may hold weights from one call to the next. The rest is for activations."""
_VAE_SHARE = 0.1
"""Of that. The other parts that are compared at once divide the rest."""


def expected_by_stock(
    files: ModelFiles,
    parts: Sequence[str],
    compute: Callable[[Stock], Outputs],
    device: torch.device,
    engine_dtype: torch.dtype,
    tokenizer: Any = None,
) -> Expected:
    """Run `compute` in fp32 and in 16 bits, on a pipeline that has only `parts`."""
    spare = spare_bytes(device)
    streamed = {}
    for part in parts:
        share = _VAE_SHARE if part == "vae" else (1 - _VAE_SHARE) / (len(parts) - 1)
        streamed[part] = _stream(files, part, device, spare * share)

    def compute_in(dtype: torch.dtype) -> Outputs:
        modules: dict[str, Any] = dict.fromkeys(checkpoint.PARTS)
        for part, (module, stream) in streamed.items():
            _, keep_fp32 = checkpoint.precision_of(part, module, dtype)
            modules[part] = stream.at(dtype, keep_fp32)
        stock_class = files.spec.family.stock_class()
        stock = stock_class(files.spec, checkpoint.Modules(tokenizer, **modules))
        return compute(stock)

    with plain_arithmetic():
        return Expected.of(compute_in, engine_dtype)


def video_parts(spec: ModelSpec) -> list[str]:
    """All parts of the model but its text encoder."""
    return [part for part in checkpoint.parts_of(spec) if part != "text_encoder"]


def spare_bytes(device: torch.device) -> float:
    """On a CPU, weights are read in place from their mapped files, so none need be kept."""
    return _KEPT_SHARE * memory.free_bytes(device) if device.type == "cuda" else 0


@contextmanager
def plain_arithmetic() -> Iterator[None]:
    """fp32 means fp32, and not TF32. cuDNN's attention is left out, since it would build a plan for each shape."""
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    backends_of_torch: Any = torch.backends
    cudnn = backends_of_torch.cudnn.conv
    matmul = backends_of_torch.cuda.matmul
    cudnn_before = cudnn.fp32_precision
    matmul_before = matmul.fp32_precision
    cudnn.fp32_precision = "ieee"
    matmul.fp32_precision = "ieee"
    try:
        with torch.no_grad(), sdpa_kernel(backends):
            yield
    finally:
        cudnn.fp32_precision = cudnn_before
        matmul.fp32_precision = matmul_before


def _stream(files: ModelFiles, part: str, device: torch.device, spare: float) -> tuple[Any, StreamedModule]:
    stored = files.read(part)
    module = checkpoint.empty_module(files.spec, part, stored.config)
    weights = StoredWeights(stored.tensors, device, spare, files.loras_of(part))
    return module, StreamedModule(module, weights)
