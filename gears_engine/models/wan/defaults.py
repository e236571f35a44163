"""How each kind of Wan model is sampled unless the user says otherwise. Imports no torch.

The named models and the folders that are read from their configs both take these.
"""

from dataclasses import replace

from gears_engine.core.settings import TURBO, Settings
from gears_engine.models.image_use import ImageUse, each_side_rounded_down, nearest_shape
from gears_engine.sampling.growth import WAN21_SPECTRUM

WAN_2_1 = Settings(spectrum=WAN21_SPECTRUM, turbo_savings=tuple(TURBO))

# Wan's own configs list the two guidance scales the other way round, with the low-noise expert's first.
A14B = replace(WAN_2_1, frames=81, steps=40, shift=12, boundary=0.875, guidance=4, guidance_2=3)
A14B_FROM_IMAGE = replace(WAN_2_1, frames=81, steps=40, shift=5, boundary=0.9, guidance=3.5)

# Its VAE is another, whose spectrum no one has published.
TI2V_5B = Settings(
    size=(1280, 704),
    frames=121,
    size_stride=32,
    turbo_savings=("skip_steps", "reuse_guidance", "tiny_decoder"),
)
TI2V_5B_FPS = 24

TINY_DECODER_2_1 = "taew2_1"
TINY_DECODER_2_2 = "taew2_2"

AS_CLEAN_FRAME = ImageUse(is_required=False, stays_clean=True, size_rule=nearest_shape)
AS_CONDITION = ImageUse(is_required=True, stays_clean=False, size_rule=each_side_rounded_down, stretches=True)


def in_four_steps(settings: Settings) -> Settings:
    """For the Lightning and lightx2v distillations: 1000, 750, 500 and 250, after a shift of 5."""
    return settings.changed(timesteps=(1000, 937.5, 2500 / 3, 625))


def as_fastwan(settings: Settings) -> Settings:
    """These timesteps have had their shift already."""
    return settings.changed(timesteps=(1000, 757, 522), sampler="renoise")


def as_anyflow(settings: Settings) -> Settings:
    """It takes any number of steps, so it has no list of timesteps."""
    return replace(settings, sampler="euler", steps=4, guidance=1)
