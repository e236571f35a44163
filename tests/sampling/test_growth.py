"""Progressive resolution, against closed forms."""

import asyncio
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers import WanPipeline
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import dctn, idctn

from gears_engine import InputError, Item, Settings
from gears_engine.core.settings import TURBO
from gears_engine.core.types import Geometry
from gears_engine.models.catalog import NAMED
from gears_engine.sampling.enlarge import enlarge
from gears_engine.sampling.growth import WAN21_SPECTRUM, Enlargement, Growth, growth_level, halved
from gears_engine.sampling.schedule import Schedule, flow_schedule
from gears_engine.search import METHODS, Context
from gears_engine.search.planning import IdleExecutor, fitted, planned_cost
from gears_kernels.error_measures import relative_error
from gears_kernels.solver_step import keyed_noise
from tests.support.scripted import Scripted, search
from tests.support.stock_runs import StockRun

WAN = NAMED["wan-1.3b"].defaults
LEVELS = flow_schedule(50, 5).levels


def spectrum_of(latents):
    return dctn(latents, axes=(-2, -1), norm="ortho")


def from_spectrum(spectrum):
    return idctn(spectrum, axes=(-2, -1), norm="ortho")


@pytest.mark.parametrize(
    ("size", "small", "step"),
    [((832, 480), (416, 240), 23), ((1280, 704), (640, 352), 29), ((256, 256), (128, 128), 11)],
)
def test_detail_starts_to_show_at_the_published_steps(size, small, step):
    half = halved(Geometry(*size, frames=33), stride=16)
    assert half == Geometry(*small, frames=33)
    assert LEVELS[step] <= growth_level(WAN21_SPECTRUM, half) < LEVELS[step - 1]


def test_enlarging_pads_the_cosine_spectrum_with_noise():
    random = np.random.default_rng(0)
    small = random.normal(size=(2, 3, 6, 4))
    noise = random.normal(size=(2, 3, 10, 8))
    wanted = 0.9 * spectrum_of(noise)
    wanted[..., :6, :4] = 1.1 * spectrum_of(small) + 0.2 * spectrum_of(noise)[..., :6, :4]

    growth = Growth(source=None, keep=1.1, low_std=0.2, high_std=0.9, key=0)
    grown = enlarge(torch.tensor(small), torch.tensor(noise), growth)
    assert grown.dtype == torch.float32
    assert grown.numpy() == pytest.approx(from_spectrum(wanted), abs=1e-5)


@given(st.integers(2, 9), st.integers(2, 9), st.integers(0, 49))
def test_a_constant_grows_into_the_same_constant_at_a_level_of_the_grid(rows, columns, step):
    full = Geometry(16 * columns, 16 * rows, frames=1)
    small = halved(full, stride=16)
    enlargement = Enlargement(small, full, LEVELS)
    growth = enlargement.growth(step, key=0)
    level = LEVELS[enlargement.rejoining_step(step)]

    signal = torch.full((small.height // 8, small.width // 8), 3 * (1 - LEVELS[step]))
    grown = enlarge(signal, noise=torch.zeros(2 * rows, 2 * columns), growth=growth)
    assert grown.numpy() == pytest.approx(3 * (1 - level), abs=1e-5)
    # Its noise is white: as strong in the old frequencies as in the new.
    assert math.hypot(growth.keep * LEVELS[step], growth.low_std) == pytest.approx(level) == growth.high_std


class GaussianModel(IdleExecutor):
    """Runs requests on an ideal denoiser, for latents whose cosine spectrum follows Wan's power law.

    Each of a latent's many frames is a sample of its own.
    """

    def __init__(self, full, samples):
        self.full = full
        self.samples = samples

    def power(self, geometry):
        rows, columns = np.ogrid[: geometry.height // 8, : geometry.width // 8]
        cycles = np.maximum(np.hypot(rows, columns), 1) / 2
        # A smaller picture of the same scene has the same values, but fewer of them.
        area_share = geometry.width * geometry.height / (self.full.width * self.full.height)
        return area_share * 219.4847 * cycles**-2.422687

    def noise(self, key, number, geometry):
        shape = (self.samples, geometry.height // 8, geometry.width // 8)
        return np.random.default_rng([key, number]).standard_normal(shape, np.float32)

    async def rollout(self, rollout):
        """States are kept as spectra, in which white noise is white too."""
        geometry = rollout.batch_key.geometry
        x, estimate = rollout.state or (0, 0)
        if rollout.growth:
            noise = torch.tensor(self.noise(rollout.growth.key, 0, geometry))
            x = spectrum_of(enlarge(torch.tensor(from_spectrum(x)), noise, rollout.growth).numpy())
            estimate = math.nan  # No step may read it.
        for noising in rollout.noisings:
            x = noising.keep * x + noising.std * self.noise(noising.key, 0, geometry)
        return self.take([step.solver for step in rollout.steps], x, estimate, rollout.key, geometry, LEVELS)

    def take(self, steps, x, estimate, key, geometry, levels):
        power = self.power(geometry).astype(np.float32)
        for step in steps:
            level = levels[step.number]
            history = step.c * estimate if step.c else 0
            if step.q:
                estimate = x * ((1 - level) * power / ((1 - level) ** 2 * power + level**2))
            x = step.a * x + step.b * estimate + history + step.d * self.noise(key, step.number, geometry)
        return x, estimate

    def by_band(self, x):
        """The samples' power as a share of the true one, from the coarsest shapes to the finest."""
        share = (x**2).mean(0) / self.power(self.full)
        rows, columns = np.indices(share.shape)
        band = np.digitize(np.hypot(rows, columns), [2, 5, 10, 16])
        return np.array([share[band == number].mean() for number in range(5)])

    def drafts(self, until=None, **changes):
        ctx = Context(self, Item("noise", seed=1), WAN.changed(size=(self.full.width, self.full.height), **changes))
        return asyncio.run(ctx.rollout(ctx.noise("c0"), until=until)).state[0]


@pytest.fixture(scope="module")
def gaussian():
    return GaussianModel(Geometry(240, 256, frames=33), samples=600)  # The width is rounded when halved.


def test_progressive_samples_have_the_spectrum_of_plain_ones(gaussian):
    plain = gaussian.by_band(gaussian.drafts())
    assert plain == pytest.approx(1, abs=0.11)  # The solver's own error, at 50 steps.
    for level in (None, 0.864):
        progressive = gaussian.by_band(gaussian.drafts(progressive=True, grow_at=level))
        assert progressive[0] == pytest.approx(plain[0], abs=0.1)  # Four frequencies: little to average.
        assert progressive[1:] == pytest.approx(plain[1:], abs=0.04)


def test_turbos_skips_keep_that_spectrum_too(gaussian):
    skipping = gaussian.by_band(gaussian.drafts(progressive=True, grow_at=0.864, skip_steps=4))
    assert skipping == pytest.approx(1, abs=0.17)  # Skipping alone is up to 0.16 off.
    assert skipping[1] == pytest.approx(1, abs=0.06)


def test_one_long_step_after_growing_would_lose_coarse_shapes(gaussian):
    """That is the published recipe, which was made for deterministic solvers."""
    small = gaussian.drafts(until=23, progressive=True, grow_at=0.864)
    ratio = math.sqrt(240 * 256 / (128 * 128))
    scale = ratio / (1 + (ratio - 1) * LEVELS[23])
    x = LEVELS[23] * gaussian.noise(0, 0, gaussian.full)
    x[:, :16, :16] = small
    levels = [*LEVELS[:23], scale * LEVELS[23], *LEVELS[24:]]
    clean, _ = gaussian.take(Schedule(levels).steps("sde", 23, 50), scale * x, 0, 1, gaussian.full, levels)
    assert gaussian.by_band(clean)[1] < 0.9


@torch.no_grad()
def test_an_engines_progressive_draft_is_diffusers_transformer_driven_by_hand(open_engine, tiny_wan):
    """Of 10 steps, 0 to 5 are small. Level 0.769 grows to 0.870, so the draft rejoins at 0.882, step 4."""
    engine = open_engine(method="base", size=(96, 64), guidance=1, progressive=True, grow_at=0.8)
    run = StockRun(engine, Item("a koala"))
    pipeline = WanPipeline.from_pretrained(tiny_wan)
    text, _ = pipeline.encode_prompt("a koala", do_classifier_free_guidance=False, max_sequence_length=512)
    schedule = flow_schedule(10, 5)

    def noise(purpose, rows, columns, step=0):
        key = torch.tensor([run.context._key("c0", purpose)])
        flat = keyed_noise(key, torch.tensor([step]), size=3 * rows * columns * 16)
        patches = flat.view(3, rows // 2, columns // 2, 2, 2, 16)
        return patches.permute(5, 0, 1, 3, 2, 4).reshape(1, 16, 3, rows, columns)

    def denoised(x, start, stop, purpose):
        previous = 0
        for step in schedule.steps("sde", start, stop):
            estimate = x + step.q * pipeline.transformer(x, torch.tensor([step.timestep]), text).sample
            x = step.a * x + step.b * estimate + step.c * previous + step.d * noise(purpose, *x.shape[-2:], step.number)
            previous = estimate
        return x

    small = denoised(noise("noise", 4, 6), start=0, stop=6, purpose="small steps")
    before, after = schedule.levels[6], schedule.levels[4]
    scale = 2 * (1 - after) / (1 - before)
    grown = spectrum_of(noise("growth", 8, 12).numpy())
    low = scale * spectrum_of(small.numpy()) + math.sqrt(after**2 - (scale * before) ** 2) * grown[..., :4, :6]
    grown *= after
    grown[..., :4, :6] = low
    wanted = denoised(torch.tensor(from_spectrum(grown)), start=4, stop=10, purpose="steps")
    assert relative_error(run.by_engine(), wanted) < 1e-4


def test_a_draft_rejoins_the_grid_afresh_and_a_repair_stays_at_full_size():
    executor = Scripted()
    search(executor, defaults=WAN, progressive=True, reuse_guidance=1)
    small, full = (rollout for rollout in executor.rollouts if rollout.name == "c0")
    assert small.batch_key.geometry == full.growth.source == Geometry(416, 240, 33)
    assert [step.solver.number for step in (*small.steps, *full.steps)] == [*range(24), *range(15, 50)]
    assert (full.steps[0].passes, full.steps[0].solver.c, full.noisings) == (2, 0, ())
    assert len({small.key, full.key, full.growth.key, small.noisings[0].key}) == 4

    repairs = [rollout for rollout in executor.rollouts if "." in rollout.name]
    assert {(rollout.growth, rollout.batch_key) for rollout in repairs} == {(None, full.batch_key)}


def test_stopping_on_the_way_changes_nothing():
    model = GaussianModel(Geometry(64, 64, frames=33), samples=1)
    ctx = Context(model, Item("noise", seed=1), WAN.changed(size=(64, 64), progressive=True, grow_at=0.864))
    latent = ctx.noise("c0")
    for stop in (5, 24, 25, 50):
        latent = asyncio.run(ctx.rollout(latent, until=stop))
    assert np.array_equal(latent.state[0], model.drafts(progressive=True, grow_at=0.864))


class SizeChecker(Scripted):
    """A state is its size."""

    async def rollout(self, rollout):
        size = rollout.batch_key.geometry
        assert rollout.state in (None, size) if rollout.growth is None else rollout.state == rollout.growth.source
        assert not (rollout.growth and rollout.noisings), "that noise was meant for the small latent"
        self.rollouts.append(rollout)
        return size

    async def evaluate(self, state, batch_key, prompt, preview=False):
        assert state == batch_key.geometry == WAN.geometry
        return await super().evaluate("any", batch_key, prompt, preview)


@pytest.mark.parametrize("model", ["wan-1.3b", "wan2.2-a14b"])
@pytest.mark.parametrize("method", list(METHODS))
def test_every_method_scores_at_full_size_and_small_passes_cost_a_quarter_of_a_budget(method, model):
    defaults = NAMED[model].defaults.changed(size=WAN.size, frames=WAN.frames, steps=16, method=method, **TURBO)
    executor = SizeChecker()
    ctx, _ = search(executor, defaults=defaults, budget=300)
    small = sum(rollout.nfe for rollout in executor.rollouts if rollout.batch_key.geometry != WAN.geometry)
    full = sum(rollout.nfe for rollout in executor.rollouts) - small
    plan = planned_cost(ctx.settings)
    assert (plan.nfe, plan.small_nfe) == (ctx.cost.nfe, ctx.cost.small_nfe) == (small + full, small)
    assert small > 0 and full + small / 4 <= 300
    larger = planned_cost(defaults.changed(population=ctx.sizes.population + 1))
    assert larger.charged > 300 or method == "base"


def test_a_draft_grows_before_the_experts_change():
    executor = Scripted()
    search(executor, defaults=NAMED["wan2.2-a14b"].defaults, method="base", progressive=True, grow_at=0.5)
    legs = [(rollout.batch_key.expert, rollout.growth is not None) for rollout in executor.rollouts]
    assert legs == [(0, False), (0, True), (1, False)]


@pytest.mark.parametrize("changes", [{"size": (16, 16)}, {"steps": 1}, {"steps": 2}, {"grow_at": 1}])
def test_where_nothing_would_be_saved_a_draft_is_the_plain_one(changes):
    plain, progressive = Scripted(), Scripted()
    search(plain, defaults=WAN, **changes)
    search(progressive, defaults=WAN, progressive=True, **changes)
    assert progressive.rollouts == plain.rollouts


def test_a_model_whose_spectrum_is_unknown_needs_a_level():
    unknown = replace(WAN, spectrum=None)
    with pytest.raises(InputError, match="needs grow_at"):
        unknown.changed(progressive=True)
    assert planned_cost(fitted(Settings(progressive=True, grow_at=0.9))).small_nfe > 0
    with pytest.raises(InputError, match="progressive cannot be used"):
        NAMED["cogvideox-2b"].settings(progressive=True, grow_at=0.9)
