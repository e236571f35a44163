"""Makes a diffusers transformer use an attention library that diffusers cannot find by itself."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch.nn.functional as F
from torch import Tensor

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Of [rows, tokens, heads, head_dim] tensors."""


def attending_with(transformer: Any, attend: Attend) -> AbstractContextManager[Any]:
    """A context in which `attend` computes the attention of a diffusers transformer."""
    processor = next(layer.processor for layer in transformer.modules() if hasattr(layer, "processor"))
    home = sys.modules[type(processor).__module__]
    if hasattr(home, "dispatch_attention_fn"):
        return mock.patch.object(home, "dispatch_attention_fn", lambda q, k, v, **_: attend(q, k, v))

    # diffusers' older processors call torch directly, with the heads before the tokens.
    def heads_first(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
        return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)

    functional = SimpleNamespace(**vars(F))
    functional.scaled_dot_product_attention = heads_first
    return mock.patch.object(home, "F", functional)
