"""How long a search will take, from its planned cost and the measured pace of the device."""

from dataclasses import dataclass

_MINUTE = 60
_HOUR = 60 * _MINUTE
_DAY = 24 * _HOUR

# For work that was not timed, because only one call's settings ask for it.
_SMALL_PASS_SHARE = 0.25
_PREVIEW_SHARE = 0.1

_SWAPS_PER_SEARCH = 2


@dataclass(frozen=True)
class Pace:
    """The seconds that a device takes for one transformer pass and for one decode."""

    pass_seconds: float
    decode_seconds: float
    small_pass_seconds: float | None = None
    """A pass at half size, if the settings that were timed are progressive."""
    preview_seconds: float | None = None
    """A decode by the tiny decoder, if the settings that were timed use it."""
    swap_seconds: float = 0.0
    """Bringing in the other expert, where the two do not fit the device together."""


@dataclass(frozen=True)
class Estimate:
    """The device time of one search, without scoring, encoding prompts or waiting for the MLLM."""

    nfe: int
    decodes: int
    pace: Pace
    is_open_ended: bool = False
    """The method did not end in planning, so the counts are only where its plan was cut off."""
    small_nfe: int = 0
    """Those of `nfe` that are taken at half size."""
    preview_decodes: int = 0
    """Those of `decodes` that the tiny decoder makes."""

    @property
    def seconds(self) -> float:
        pace = self.pace
        small_pass_seconds = pace.small_pass_seconds or _SMALL_PASS_SHARE * pace.pass_seconds
        preview_seconds = pace.preview_seconds or _PREVIEW_SHARE * pace.decode_seconds

        full_passes = (self.nfe - self.small_nfe) * pace.pass_seconds
        small_passes = self.small_nfe * small_pass_seconds
        full_decodes = (self.decodes - self.preview_decodes) * pace.decode_seconds
        previews = self.preview_decodes * preview_seconds
        swaps = _SWAPS_PER_SEARCH * pace.swap_seconds
        return full_passes + small_passes + full_decodes + previews + swaps

    def __str__(self) -> str:
        pass_time = f"{self.pace.pass_seconds:.3g} s"
        decode_time = f"{self.pace.decode_seconds:.3g} s"
        pace = f"a pass takes {pass_time} and a decode {decode_time}"
        if self.is_open_ended:
            return f"This method has no planned end. On this device {pace}"
        duration = in_words(self.seconds)
        return f"A search of {self.nfe:,} NFE should take {duration} on this device, where {pace}"


def in_words(seconds: float) -> str:
    """A rough duration, such as "about 12 minutes"."""
    if seconds < 1.5:
        return "a second or so"
    if seconds < 2 * _MINUTE:
        return f"about {seconds:.0f} seconds"
    if seconds < 2 * _HOUR:
        return f"about {seconds / _MINUTE:.0f} minutes"
    if seconds < 2 * _DAY:
        return f"about {seconds / _HOUR:.1f} hours"
    return f"about {seconds / _DAY:,.1f} days"
