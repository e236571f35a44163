"""CogVideoX-2B as the runtime sees it."""

from collections.abc import Sequence

from torch import Tensor

from gears_engine.core.tuning import Tuning
from gears_engine.core.types import Geometry
from gears_engine.models.arithmetic import apply_layer
from gears_engine.models.backbone import DecodeMode
from gears_engine.models.base_backbone import BaseBackbone
from gears_engine.models.cogvideox.denoiser import CogVideoXDenoiser
from gears_engine.models.cogvideox.transformer import Transformer
from gears_engine.models.spec import ModelSpec
from gears_engine.weights.checkpoint import Modules
from gears_kernels.ops import Ops


class CogVideoXBackbone(BaseBackbone[Transformer]):
    unused_ops = ("qk_norm_rope", "text_attention", "winograd_norm_silu")
    # Its decoder's chunks have a fixed size.
    decode_modes: Sequence[DecodeMode] = (DecodeMode.FASTEST, DecodeMode.HISTORY_ON_HOST)

    def __init__(self, spec: ModelSpec, modules: Modules, ops: Ops, tuning: Tuning) -> None:
        super().__init__(spec, modules, [Transformer(modules.transformer, ops)], tuning)
        self.slot_bytes = self.token_limit * spec.width * self.dtype.itemsize

    def tokenize(self, prompt: str) -> tuple[int, ...]:
        return tuple(self._tokenizer(prompt, verbose=False).input_ids)

    def text_rows_of_many(self, prompts: Sequence[Sequence[int]]) -> list[Tensor]:
        """Padded and unmasked, as CogVideoX was trained."""
        padding = [self._tokenizer.pad_token_id] * self.token_limit
        return super().text_rows_of_many([[*tokens, *padding[len(tokens) :]] for tokens in prompts])

    def project_text(self, rows: Tensor, expert: int = 0) -> Tensor:
        """[token limit, width]: the text stream as it enters the first block."""
        return apply_layer(self._transformer.text_in, rows.to(self.dtype))

    def denoiser(
        self,
        geometry: Geometry,
        slots: int,
        branches: int,
        compiled: bool = True,
        expert: int = 0,
        has_image: bool = False,
    ) -> CogVideoXDenoiser:
        return CogVideoXDenoiser(
            self._transformer,
            grid=self._spec.grid(geometry),
            token_limit=self.token_limit,
            slots=slots,
            branches=branches,
            compiled=compiled and bool(self._tuning.compile),
        )
