"""The two records that describe a video model before its weights load: `Family` and `ModelSpec`. Imports no torch."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal, Protocol

from gears_engine.core.errors import InputError
from gears_engine.core.pictures import Picture
from gears_engine.core.settings import Settings
from gears_engine.core.types import Diagnoser, Geometry
from gears_engine.models.image_use import ImageUse, Size
from gears_engine.weights.layouts import DIFFUSERS_LAYOUT, SCHEDULER_CONFIG, Layout
from gears_engine.weights.stored_model import HubLora, Networks

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Configs:
    """The configs of a model folder, in diffusers' terms whatever its layout."""

    folder: Path
    index: dict[str, Any]
    transformer: dict[str, Any]
    vae: dict[str, Any]

    @property
    def scheduler_file(self) -> Path:
        """It need not exist."""
        return self.folder / SCHEDULER_CONFIG


def _runs_every_variant(configs: Configs) -> None:
    return None


def _claims_no_other(configs: Configs) -> bool:
    return False


def _no_negative_prompt() -> str:
    return ""


@dataclass(frozen=True, kw_only=True, repr=False)
class Family:
    """All that differs between one architecture and another. The rest of the engine asks this record.

    Classes that need torch are named as `MODULE:CLASS`, and imported on first use.
    """

    name: str
    title: str
    """How messages speak of the checkpoints that are supported."""
    pipeline: str
    """The `_class_name` in the `model_index.json` of this family's folders."""
    claims: Callable[[Configs], bool] = _claims_no_other
    """Whether a folder is of this family whatever pipeline it names."""

    read_spec: Callable[[Family, Configs], ModelSpec]
    unsupported: Callable[[Configs], str | None] = _runs_every_variant
    """What the model is, such as "a model with two transformers", if it is a variant that cannot be run."""
    networks: Networks
    other_layouts: tuple[Layout, ...] = ()
    """Those that its folders may have, besides diffusers'."""

    backbone: str
    """The engine's own forward pass. It is called with (spec, modules, ops, tuning), and gives a `Backbone`."""
    decoder: str
    """It is called with (vae, dtype, ops). That gives a function of a latent, as [frames, height, width, channels],
    and a `DecodeMode`, which makes the frames."""
    stock: str
    """The `Stock` adapter of the library's pipeline, which the backbone is checked against."""
    half_dtype: str = "bfloat16"
    """The name in torch of the 16-bit type that it runs in."""
    has_shift: bool = True
    """Whether its noise schedule, which a spec's `defaults` carry, takes a shift."""
    negative_prompt: Callable[[], str] = _no_negative_prompt
    """Gives the text for a model whose defaults have none. It may download it."""

    pass_flops: Callable[[ModelSpec, Geometry], int]
    block_parameters: Callable[[ModelSpec], int]
    work_values: Callable[[ModelSpec, Geometry], int]
    """About how many values the encoded prompts and a decode hold on the device at once."""

    def __repr__(self) -> str:
        return f"Family({self.name!r})"

    def backbone_class(self) -> Any:
        return resolve_name(self.backbone)

    def decoder_class(self) -> Any:
        return resolve_name(self.decoder)

    def stock_class(self) -> Any:
        return resolve_name(self.stock)


@dataclass(frozen=True, kw_only=True)
class Companions:
    """What a model with a small world of its own brings along, each as `MODULE:NAME`."""

    diagnoser: str | None = None
    """A class that diagnoses by rules, and so needs no MLLM."""
    prompts: str | None = None
    """The prompts that the model understands."""
    held_out_measure: str | None = None
    """A function of a video and its prompt that no search sees, for benchmarks of quality."""


@functools.cache
def _say_once_that_the_second_scale_stays(scale: float) -> None:
    """In diffusers the second scale follows the first, so its users do not expect this."""
    log.warning(
        "--guidance sets the scale of the high-noise expert only. "
        "That of the low-noise expert stays %g, unless you give --guidance-2 too.",
        scale,
    )


class PassCounts(Protocol):
    """A search's cost, whether planned or counted."""

    @property
    def nfe(self) -> int: ...

    @property
    def small_nfe(self) -> int: ...


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """One model of a family: where it is, its sizes and its defaults."""

    name: str
    family: Family
    source: str
    """A folder or a hub id."""
    revision: str | None = None
    layout: Layout = field(default=DIFFUSERS_LAYOUT, compare=False)
    is_named: bool = False
    """Whether it is a row of the catalog, and was not read from a folder's configs."""
    is_bundled: bool = False
    """Whether its weights are installed with the package."""
    former_fingerprint: str | None = None
    """That of the weights which releases up to 0.4.0 bundled under its name."""
    transformer_folder: str | None = None
    """The subfolder of its transformer, if that is not the layout's usual one."""
    loras: tuple[HubLora, ...] = ()
    """Those that make it the model that it is. They are applied before the user's."""

    heads: int
    head_dim: int
    ffn_width: int
    layers: int
    control_layers: tuple[int, ...] = ()
    """The blocks after which a control block's hint is added."""
    text_tokens: int
    latent_channels: int = 16
    experts: int = 1
    """Transformers of that size. Of two, the first serves the noise levels from the defaults' boundary up."""
    image_use: ImageUse | None = None
    """None for a model of text alone."""
    tiny_decoder: str | None = None
    """The name of the published one that fits its VAE."""

    fps: float = 16
    pixel_stride: int = 16
    """Pixels along each side of a token."""
    frame_stride: int = 4
    """Valid videos have a multiple of this many frames, plus 1."""
    frames_per_latent: int = 4

    defaults: Settings = field(default_factory=Settings)
    stated_shift_note: str | None = None
    """What to tell a user who asks for no shift, if the folder states another than the named models have."""
    reward: str | None = None
    """The source of its default reward, if that is not the usual one."""
    companions: Companions = Companions()

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def blocks(self) -> int:
        return self.layers + len(self.control_layers)

    @property
    def networks(self) -> Networks:
        return self.family.networks

    def answers_to(self, name: object) -> bool:
        """Whether a request that names a model means this one."""
        return name == self.name

    def settings(self, start: Settings | None = None, /, **changes: Any) -> Settings:
        """The model's defaults, or `start`, with `changes`. A size that the model cannot make is refused."""
        settings = (start or self.defaults).changed(**changes)
        width, height = settings.size
        self._require_multiple("width", width, stride=self.pixel_stride)
        self._require_multiple("height", height, stride=self.pixel_stride)
        self._require_multiple("frames", settings.frames, stride=self.frame_stride, plus=1)
        if not self.family.has_shift and settings.shift != self.defaults.shift:
            raise InputError(f"{self.name} has a fixed noise schedule, so shift cannot be changed")
        sets_first_scale_only = changes.get("guidance") is not None and changes.get("guidance_2") is None
        if sets_first_scale_only and settings.guidance_2 not in (None, settings.guidance):
            _say_once_that_the_second_scale_stays(settings.guidance_2)
        return settings

    def _require_multiple(self, name: str, value: int, *, stride: int, plus: int = 0) -> None:
        excess = (value - plus) % stride
        if not excess:
            return
        below = value - excess
        nearest = " or ".join(str(valid) for valid in (below, below + stride) if valid > 0)
        rule = f"a multiple of {stride} plus {plus}" if plus else f"a multiple of {stride}"
        raise InputError(f"{name} must be {rule} for {self.name}, not {value}; use {nearest}")

    @property
    def takes_image(self) -> Literal["never", "optional", "required"]:
        if self.image_use is None:
            return "never"
        return "required" if self.image_use.is_required else "optional"

    @property
    def keeps_first_frame_clean(self) -> bool:
        return self.image_use is not None and self.image_use.stays_clean

    def require_image_fits(self, has_image: bool) -> None:
        """Refuse an item with an image that the model cannot use, or without one that it needs."""
        if has_image and self.takes_image == "never":
            raise InputError(f"{self.name} takes no image; wan2.2-5b and wan2.2-i2v-a14b start from one")
        if not has_image and self.takes_image == "required":
            raise InputError(f"{self.name} starts from an image; give one with --image or in an `image` column")

    def size_for_image(self, width: int, height: int, usual_size: Size) -> Size:
        """The size of video that has an image's shape, and about the area of `usual_size`."""
        if self.image_use is None or self.image_use.size_rule is None:
            return usual_size
        return self.image_use.size_rule(Fraction(width, height), math.prod(usual_size), self.pixel_stride)

    def first_frame(self, picture: Picture, geometry: Geometry) -> Image:
        """`picture` as the model sees it."""
        assert self.image_use is not None
        return self.image_use.fit(picture.pil(), (geometry.width, geometry.height), self.pixel_stride)

    def with_negative_prompt(self, settings: Settings) -> Settings:
        """`settings` with the family's negative prompt, if they need one and have none."""
        if not settings.lacks_negative_prompt:
            return settings
        return replace(settings, negative_prompt=self.family.negative_prompt())

    def shift_note(self, asked: float | None) -> str | None:
        return self.stated_shift_note if asked is None else None

    def grid(self, geometry: Geometry) -> tuple[int, int, int]:
        """Video tokens along time, height and width."""
        frames = (geometry.frames - 1) // self.frames_per_latent + 1
        rows = geometry.height // self.pixel_stride
        columns = geometry.width // self.pixel_stride
        return frames, rows, columns

    def video_tokens(self, geometry: Geometry) -> int:
        return math.prod(self.grid(geometry))

    def pass_flops(self, geometry: Geometry) -> int:
        """One transformer pass as the paper counts it: the blocks' matrix products, over all padded text tokens."""
        return self.family.pass_flops(self, geometry)

    def search_flops(self, cost: PassCounts, settings: Settings) -> int:
        """Of a search's transformer passes, each at the size at which it is taken."""
        full_size = (cost.nfe - cost.small_nfe) * self.pass_flops(settings.geometry)
        small = cost.small_nfe * self.pass_flops(settings.small_geometry or settings.geometry)
        return full_size + small

    @property
    def block_parameters(self) -> int:
        return self.family.block_parameters(self)

    def work_values(self, geometry: Geometry) -> int:
        return self.family.work_values(self, geometry)

    @property
    def has_rule_diagnoser(self) -> bool:
        return self.companions.diagnoser is not None

    def rule_diagnoser(self) -> Diagnoser | None:
        if self.companions.diagnoser is None:
            return None
        diagnoser_class = resolve_name(self.companions.diagnoser)
        return diagnoser_class()

    def sample_prompts(self) -> tuple[str, ...]:
        """Empty for a model that understands any prompt."""
        if self.companions.prompts is None:
            return ()
        return resolve_name(self.companions.prompts)

    def held_out_measure(self) -> Callable[..., float] | None:
        if self.companions.held_out_measure is None:
            return None
        return resolve_name(self.companions.held_out_measure)
