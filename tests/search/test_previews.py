"""Ranking on the tiny decoder, with the finalists decoded and scored in full."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest

from gears_engine import SearchError
from gears_engine.core.work import Decoded, Evaluation
from gears_engine.search import METHODS
from gears_engine.search.planning import planned_cost
from tests.support.scripted import Scripted, search

TINY_PIXEL = 1
FULL_PIXEL = 2
SEARCHING = [method for method in METHODS if method != "base"]


class TwoDecoders(Scripted):
    """The tiny decoder's scores are all far above the full one's, and in another order."""

    def __init__(self, tiny=None, full=None, refuses=lambda state: False):
        super().__init__()
        self.given = {True: tiny or {}, False: full or {}}
        self.refuses = refuses
        self.in_full = []

    async def evaluate(self, state, batch_key, prompt, preview=False):
        refusal = "its file is missing" if preview and self.refuses(state) else None
        preview = preview and not refusal
        if not preview:
            self.in_full.append(state)
        frames = np.full((1, 1, 1, 3), TINY_PIXEL if preview else FULL_PIXEL, np.uint8)
        score = self.given[preview].get(state, Random(f"{state} {preview}").random())
        return Evaluation(Decoded(frames, is_preview=preview, preview_refusal=refusal), score + 100 * preview)

    async def latent_of(self, state, batch_key):
        return f"the latent of {state}"


def test_the_best_two_previews_are_decided_between_by_their_full_scores_alone():
    executor = TwoDecoders(tiny={"c1": 9, "c4": 8}, full={"c1": 2, "c4": 3, "c0": 50})
    ctx, winner = search(executor, method="best-of-n", tiny_decoder=True, keep_candidates=True)
    assert executor.in_full == ["c1", "c4"]
    assert (winner.candidate.id, winner.scores.total, winner.candidate.preview_scores.total) == ("c4", 3, 108)
    assert [c.id for c in ctx.candidates if not c.is_preview] == ["c1", "c4"]
    assert [c.video.max() for c in ctx.candidates] == [
        TINY_PIXEL if c.is_preview else FULL_PIXEL for c in ctx.candidates
    ]


@pytest.mark.parametrize("method", SEARCHING)
def test_every_method_returns_a_full_video_at_the_planned_cost(method):
    executor = TwoDecoders()
    ctx, winner = search(executor, method=method, steps=6, tiny_decoder=True)
    plan = planned_cost(ctx.settings)
    assert (ctx.cost.decodes, ctx.cost.preview_decodes) == (plan.decodes, plan.preview_decodes)
    assert (plan.decodes, plan.preview_decodes) == (len(ctx.candidates) + 2, len(ctx.candidates))
    assert winner.frames.max() == FULL_PIXEL
    assert winner.scores.total < 1
    assert len(set(executor.in_full)) == 2
    assert all(case.scores.total > 100 for case in executor.cases)


def test_a_finalist_of_gears_has_passed_the_gate():
    class Gated(TwoDecoders):
        async def evaluate(self, state, batch_key, prompt, preview=False):
            evaluation = await super().evaluate(state, batch_key, prompt, preview)
            return replace(evaluation, scores=(999, 999, -1)) if state == "c0" else evaluation

    executor = Gated()
    search(executor, tiny_decoder=True)
    assert "c0" not in executor.in_full


def test_one_sample_is_decoded_in_full_at_once():
    ctx, _ = search(TwoDecoders(), method="base", tiny_decoder=True)
    assert (ctx.cost.decodes, ctx.cost.preview_decodes, ctx.fallbacks) == (1, 0, [])


@pytest.mark.parametrize("method", SEARCHING)
def test_a_refused_tiny_decoder_is_recorded_once_and_leaves_the_plain_search(method):
    plain, _ = search(TwoDecoders(), method=method, steps=6)
    ctx, _ = search(TwoDecoders(refuses=lambda state: True), method=method, steps=6, tiny_decoder=True)
    assert (ctx.candidates, ctx.cost) == (plain.candidates, plain.cost)
    assert [(f.stage, f.reason) for f in ctx.fallbacks] == [("tiny_decoder", "its file is missing")]


@pytest.mark.parametrize("refused", ["c0", "c3"])
def test_scores_of_two_decoders_are_never_ranked_together(refused):
    with pytest.raises(SearchError, match="decoder changed"):
        search(TwoDecoders(refuses=lambda state: state == refused), tiny_decoder=True)


def test_a_finalist_that_fails_in_full_cannot_win():
    executor = TwoDecoders(tiny={"c1": 9, "c4": 8}, full={"c1": float("nan")})
    ctx, winner = search(executor, method="best-of-n", tiny_decoder=True)
    assert (winner.candidate.id, ctx.candidates[1].route) == ("c4", "invalid")


def test_a_winner_that_a_method_chose_by_itself_is_the_only_finalist(monkeypatch):
    async def contrary(ctx):
        drafts = await ctx.gather(ctx.draft(number) for number in range(3))
        ctx.best(drafts)
        return min(drafts, key=lambda sample: sample.scores.total)

    monkeypatch.setitem(METHODS, "contrary", contrary)
    executor = TwoDecoders(tiny={"c1": -5})
    _, winner = search(executor, method="contrary", tiny_decoder=True)
    assert executor.in_full == [winner.candidate.id] == ["c1"]


@pytest.mark.parametrize("method", ["gears", "best-of-n"])
def test_every_candidate_keeps_its_latent_only_on_request(method):
    kept, _ = search(TwoDecoders(), method=method, keep_latents=True)
    assert all(c.latent.removesuffix(" edit") == f"the latent of {c.id}" for c in kept.candidates)
    assert {c.latent for c in search(TwoDecoders(), method=method)[0].candidates} == {None}
