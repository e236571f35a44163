"""What a search does. How the engine runs it is in `Tuning`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

from gears_engine.core import parsers
from gears_engine.core.declarations import DECLARED, Option, method_options, option_of, setting, unknown_name
from gears_engine.core.distilled import FEW_STEP_DEFAULTS, as_the_model_sees, refuse_another_shift
from gears_engine.core.errors import InputError
from gears_engine.core.types import Geometry
from gears_engine.sampling.few_step import FewStepSchedule
from gears_engine.sampling.growth import Spectrum, halved
from gears_engine.sampling.schedule import Schedule, ScheduleMaker, flow_schedule

SPEEDS = ("exact", "fast", "turbo")
TURBO: dict[str, Any] = {
    "skip_steps": 4,
    "reuse_guidance": 0.84,
    "progressive": True,
    "tiny_decoder": True,
}
"""The value that `turbo` gives each saving. A model's `turbo_savings` say which of them it takes."""
SAVINGS = list(TURBO)
"""The switches that skip work."""
MAX_SIDE = 2048
MAX_FRAMES = 401
MAX_POPULATION = 256

_GIVEN_BY_THE_MODEL = ("schedule", "make_schedule", "boundary", "spectrum", "size_stride", "turbo_savings")


@dataclass(frozen=True, init=False, repr=False)
class Settings:
    """The settings that all methods share, and the values of those that methods declare.

    Either kind is a keyword here and in the API, an attribute, and a flag of `gears generate`.
    Every method's settings are accepted and kept whichever method is chosen, because a later call
    may choose another. The defaults are the paper's, for Wan2.1.
    """

    method: str
    budget: int | None = setting(
        default=None,
        parse=parsers.whole_number(1, 10**9),
        summary="NFE per video at most; sets the population, unless that is given too",
    )
    population: int | None = setting(
        default=None,
        parse=parsers.whole_number(1, MAX_POPULATION),
        summary="first drafts or beams (6; dlbs 4; evosearch and imagery 10)",
    )
    size: tuple[int, int] = setting(
        default=(832, 480),
        parse=parsers.width_and_height(MAX_SIDE),
        summary="WIDTHxHEIGHT",
    )
    frames: int = setting(
        default=33,
        parse=parsers.whole_number(1, MAX_FRAMES),
        summary="frames per video",
    )
    steps: int = setting(
        default=50,
        parse=parsers.whole_number(1, 1000),
        summary="solver steps from pure noise",
    )
    guidance: float = setting(
        default=5.0,
        parse=parsers.number(1, 100),
        summary="guidance scale (of two experts, the high-noise one's); 1 runs no negative branch",
    )
    guidance_2: float | None = setting(
        default=None,
        parse=parsers.number(1, 100),
        summary="guidance scale of the low-noise expert, on a model that has two",
    )
    timesteps: tuple[float, ...] | None = setting(
        default=None,
        parse=parsers.timesteps,
        summary="a distilled model's timesteps after any shift, such as 1000,937.5,833.3,625",
    )
    sampler: str | None = setting(
        default=None,
        parse=parsers.one_of("euler", "renoise"),
        summary="how a distilled model steps between its timesteps: euler (the default) or renoise",
    )
    shift: float = setting(
        default=5.0,
        parse=parsers.number(0.01, 100),
        summary="how far the noise levels lean towards pure noise",
    )
    negative_prompt: str | None = setting(
        default=None,
        parse=parsers.text,
        summary="what to steer away from",
    )
    method_values: tuple[tuple[str, Any], ...] = ()
    """The name and value of each of the methods' own settings that is not at its default."""
    set: tuple[tuple[str, Any], ...] | None = setting(
        default=None,
        parse=parsers.assignments,
        summary="NAME=VALUE, a setting of the method; repeatable",
    )
    reward_weights: tuple[float, float, float] = setting(
        default=(1.0, 1.0, 1.0),
        parse=parsers.several(parsers.number(-100, 100), count=3),
        summary="weights of VQ,MQ,TA in the total",
    )
    diagnosis: bool = setting(
        default=True,
        parse=parsers.true_or_false,
        summary="rewrite a weak candidate's prompt before repairing it",
    )
    expand_prompt: bool = setting(
        default=False,
        parse=parsers.true_or_false,
        summary="have the diagnoser rewrite the prompt once, before the first drafts",
    )
    keep_candidates: bool = setting(
        default=False,
        parse=parsers.true_or_false,
        summary="keep every candidate's video, not only the winner's",
    )
    keep_latents: bool = setting(
        default=False,
        parse=parsers.true_or_false,
        summary="keep every candidate's clean latent",
    )
    time_limit: float | None = setting(
        default=None,
        parse=parsers.number(0, 10**7),
        summary="seconds after which a search returns the best video that it has scored",
    )
    skip_steps: int = setting(
        default=0,
        parse=parsers.whole_number(0, 1000),
        summary="steps in a row that may reuse the last clean estimate",
    )
    reuse_guidance: float = setting(
        default=0.0,
        parse=parsers.number(0, 1),
        summary="noise level below which the guidance difference is reused",
    )
    progressive: bool = setting(
        default=False,
        parse=parsers.true_or_false,
        summary="take the early steps at half the height and width",
    )
    grow_at: float | None = setting(
        default=None,
        parse=parsers.number(0.01, 1),
        summary="noise level at which a progressive draft grows (from the model's spectrum)",
    )
    tiny_decoder: bool = setting(
        default=False,
        parse=parsers.true_or_false,
        summary="rank candidates on a tiny decoder, and decode only the finalists in full",
    )

    # The rest comes from the model, and a user cannot choose it.
    schedule: str = "flow"
    """The name under which run folders record the model's noise schedule."""
    make_schedule: ScheduleMaker = flow_schedule
    """Settings travel to Ray's workers, so this must be a module's own function or class."""
    boundary: float | None = None
    """On a model with two experts, the second takes the timesteps below 1000 times this."""
    spectrum: Spectrum | None = None
    """That of the VAE's latents, where it is known. It says when a progressive draft must grow."""
    size_stride: int = 16
    """Widths and heights are multiples of this."""
    turbo_savings: tuple[str, ...] = ("skip_steps", "reuse_guidance")
    """The keys of `TURBO` that the `turbo` tier turns on for this model."""

    def __init__(self, *, method_values: tuple[tuple[str, Any], ...] = (), **chosen: Any) -> None:
        attributes = {name: chosen.pop(name, getattr(Settings, name)) for name in _GIVEN_BY_THE_MODEL}
        _refuse_unknown(chosen)
        if chosen.get("timesteps") is not None:
            chosen = _with_timesteps(chosen)
        chosen = dict(method_values) | chosen  # `replace` passes the old values beside the new.
        own_options = method_options()

        own_values = {}
        for option in all_options():
            value = option.checked(chosen.get(option.name, option.default))
            if option.name not in own_options:
                attributes[option.name] = value
            elif value != option.default:
                own_values[option.name] = value
        attributes["method_values"] = tuple(own_values.items())
        vars(self).update(attributes)  # A frozen record refuses assignment.

        self._require_what_the_model_has()
        for record in DECLARED.values():
            record.of(self)  # Runs that method's own checks.

    def _require_what_the_model_has(self) -> None:
        if self.guidance_2 is not None and self.boundary is None:
            raise InputError("guidance_2 is for a model with two experts, and this one has one")
        if self.schedule != "flow":
            for name in ("timesteps", "sampler", "progressive"):
                if getattr(self, name):
                    raise InputError(f"{name} cannot be used on the {self.schedule} noise schedule")
        if self.progressive and self.spectrum is None and self.grow_at is None:
            raise InputError(
                "progressive needs grow_at on this model, since the spectrum of its latents is not "
                "known; Wan2.1 grows at 0.86 at 832x480"
            )

    def __getattr__(self, name: str) -> Any:
        """A setting that a method has declared."""
        option = method_options().get(name)
        if option is None:
            raise AttributeError(f"'Settings' object has no attribute {name!r}")
        return dict(self.method_values).get(name, option.default)

    def __repr__(self) -> str:
        shown = [f"{name}={value!r}" for name, value in self.as_dict().items()]
        return f"Settings({', '.join(shown)})"

    def as_dict(self) -> dict[str, Any]:
        """Every setting by name, as a dry run lists them."""
        values = {option.name: getattr(self, option.name) for option in all_options()}
        values["set"] = dict(self.set) if self.set else None
        values["schedule"] = self.schedule
        values["boundary"] = self.boundary
        return values

    def changed(self, **changes: Any) -> Settings:
        """A copy with `changes`, of which those that are None are left out."""
        _refuse_unknown(changes)
        given = {name: value for name, value in changes.items() if value is not None}
        method = _choice_of_method().checked(given.get("method", self.method))
        if method != self.method:
            given.setdefault("set", None)  # Those values were the other method's.
        elif self.set and "set" in given:
            given["set"] = dict(self.set) | dict(_checked("set", given["set"]))
        if "timesteps" in given or self.timesteps:
            given = self._with_timesteps_changed(given)
        elif "sampler" in given and not self.is_few_step:
            raise InputError("sampler is for a distilled model, so give its timesteps too")
        return replace(self, **given)

    def _with_timesteps_changed(self, given: dict[str, Any]) -> dict[str, Any]:
        """What new timesteps bring with them, unless it is `given` too."""
        shift = _checked("shift", given["shift"]) if "shift" in given else None
        if "timesteps" not in given:
            refuse_another_shift(shift, usual_shift=self.shift)
            return given
        timesteps = as_the_model_sees(_checked("timesteps", given["timesteps"]), shift, usual_shift=self.shift)
        implied = {} if self.is_few_step else FEW_STEP_DEFAULTS
        return implied | {"steps": None} | given | {"timesteps": timesteps}

    def noise_schedule(self) -> Schedule:
        if self.sampler is None:
            return self.make_schedule(self.steps, self.shift)
        if self.timesteps is None:
            levels = self.make_schedule(self.steps, self.shift).levels
        else:
            levels = [timestep / 1000 for timestep in (*self.timesteps, 0)]
        return FewStepSchedule(levels, self.sampler)

    @property
    def geometry(self) -> Geometry:
        width, height = self.size
        return Geometry(width, height, self.frames)

    @property
    def small_geometry(self) -> Geometry | None:
        """The size of a progressive draft's early steps, or None if all steps are at full size."""
        small = halved(self.geometry, self.size_stride)
        return small if self.progressive and small != self.geometry else None

    @property
    def is_few_step(self) -> bool:
        """Whether the model is distilled, and so must be stepped by its own `sampler`."""
        return self.sampler is not None

    @property
    def experts(self) -> int:
        return 1 if self.boundary is None else 2

    def guidance_of(self, expert: int) -> float:
        if expert == 0 or self.guidance_2 is None:
            return self.guidance
        return self.guidance_2

    def branches_of(self, expert: int) -> int:
        """Transformer passes per solver step."""
        return 1 if self.guidance_of(expert) == 1 else 2

    @property
    def branches(self) -> int:
        """The most transformer passes that a solver step takes."""
        return max(self.branches_of(expert) for expert in range(self.experts))

    @property
    def reuses_guidance(self) -> bool:
        return self.branches > 1 and self.reuse_guidance > 0

    @property
    def savings(self) -> dict[str, Any]:
        """The switches that skip work and are on."""
        return {name: getattr(self, name) for name in SAVINGS if getattr(self, name)}

    @property
    def lacks_negative_prompt(self) -> bool:
        return self.negative_prompt is None and self.branches > 1


def all_options() -> list[Option]:
    """Every setting that a user can choose, in the order of `Settings`' fields."""
    options: list[Option] = []
    for shared in fields(Settings):
        if shared.name == "method":
            options.append(_choice_of_method())
        elif shared.name == "method_values":
            options.extend(method_options().values())
        elif shared.metadata:
            options.append(option_of(shared))
    return options


def shared_names() -> list[str]:
    """Those of the settings that belong to no method in particular."""
    own_options = method_options()
    return [option.name for option in all_options() if option.name not in own_options]


def at_speed(speed: str, changes: dict[str, Any], defaults: Settings | None = None) -> dict[str, Any]:
    """`changes` to a model's `defaults`, and the savings of the tier that they leave open."""
    if speed not in SPEEDS:
        raise InputError(f"speed must be one of {', '.join(SPEEDS)}, not {speed!r}")
    completed = dict(changes)
    if speed != "turbo":
        return completed

    defaults = defaults or Settings()
    is_few_step = defaults.is_few_step or changes.get("timesteps") is not None
    for name in defaults.turbo_savings:
        suits_the_model = not (is_few_step and name in FEW_STEP_DEFAULTS)
        if suits_the_model and completed.get(name) is None:
            completed[name] = TURBO[name]
    return completed


def _with_timesteps(chosen: dict[str, Any]) -> dict[str, Any]:
    """`chosen`, with what follows from its timesteps."""
    count = len(_checked("timesteps", chosen["timesteps"]))
    steps = chosen.get("steps")
    if steps is not None and _checked("steps", steps) != count:
        raise InputError(
            f"steps must be {count}, one for each of the model's trained timesteps, not {steps}; timesteps sets others"
        )
    return FEW_STEP_DEFAULTS | chosen | {"steps": count, "sampler": chosen.get("sampler") or "euler"}


def _checked(name: str, value: Any) -> Any:
    """The value of one shared setting."""
    return option_of(Settings.__dataclass_fields__[name]).checked(value)


def _choice_of_method() -> Option:
    """Any text passes here, because a user's method may be registered later."""
    names = list(DECLARED)
    listing = f"{', '.join(names[:-1])} or {names[-1]}"
    return Option("method", default=names[0], parse=parsers.text, summary=f"the search: {listing}")


def _refuse_unknown(names: Iterable[str]) -> None:
    known = [option.name for option in all_options()]
    for name in names:
        if name not in known:
            raise unknown_name("there is no setting", name, known)
