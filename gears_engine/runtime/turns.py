"""Gives the device the work that the scheduler picks, one turn at a time."""

import functools
import time
from collections.abc import Sequence

from gears_engine.runtime.batcher import Row
from gears_engine.runtime.encodings import Encodings
from gears_engine.runtime.evaluator import Evaluator
from gears_engine.runtime.experts import Experts
from gears_engine.runtime.jobs import DecodeJob, ScoreJob
from gears_engine.runtime.lanes import Lanes
from gears_engine.runtime.scheduler import Scheduler, Turn, Work
from gears_engine.runtime.stepper import Stepper
from gears_engine.runtime.ticket import Ticket
from gears_engine.runtime.worker import Worker

SETTLING_SECONDS = 0.01
"""How long searches are given to answer the device's last results with their next requests."""


class Turns:
    """All of its methods run on the worker.

    Only one turn is in the worker's queue at a time, so that new requests get in between.
    """

    def __init__(
        self,
        *,
        worker: Worker,
        lanes: Lanes,
        experts: Experts,
        encodings: Encodings,
        stepper: Stepper,
        evaluator: Evaluator,
    ) -> None:
        self._worker = worker
        self._lanes = lanes
        self._experts = experts
        self._encodings = encodings
        self._stepper = stepper
        self._evaluator = evaluator
        self._scheduler = Scheduler()
        self._has_posted_a_turn = False

    def add(self, work: Work) -> None:
        if isinstance(work, Row):
            self._lanes.reserve(work.ticket, work.rollout.batch_key)
        elif isinstance(work, DecodeJob):
            self._lanes.reserve(work.ticket, work.key)
        self._scheduler.add(work)
        if not self._has_posted_a_turn:
            self._post_a_turn()

    def clear(self) -> None:
        """Drop all requests and their latents. Stages that are still pending hold the scheduler."""
        self._scheduler.queue.clear()

    def _post_a_turn(self, has_settled: bool = False) -> None:
        self._has_posted_a_turn = True
        self._worker.post(functools.partial(self._take_a_turn, has_settled))

    def _take_a_turn(self, has_settled: bool) -> None:
        for lane in self._lanes:
            lane.batcher.release_finished()
        absent = self._experts.absent()
        turn = self._scheduler.next_turn(absent)
        if turn is None:
            self._has_posted_a_turn = False
            return

        first = turn.queue[0]
        if not has_settled and self._moves_weights(first, absent):
            # Requests that are on their way may share that cost, or make it needless.
            self._worker.timeline.retire(leave=0)
            time.sleep(SETTLING_SECONDS)
            self._post_a_turn(has_settled=True)
            return

        with self._worker.failing(first.future):
            if isinstance(first, Row):
                self._step(first, turn)
            elif first.is_gathered:
                self._evaluate_in_one_visit(turn)
            else:
                self._run_job(first, turn)
        self._post_a_turn()

    def _moves_weights(self, work: Work, absent: set[int]) -> bool:
        if isinstance(work, Row):
            return work.expert in absent or self._lacks_text(work)
        return work.is_gathered

    def _lacks_text(self, row: Row) -> bool:
        return row.done == 0 and self._encodings.needs_a_visit(row.tokens)

    def _step(self, first: Row, turn: Turn) -> None:
        timeline = self._worker.timeline
        key = first.rollout.batch_key
        with timeline.charged_to(self._account(turn, [first])):
            if key.expert in self._experts.absent():
                self._scheduler.note_swap()
            self._experts.bring_in(key.expert)

        # Opening a lane is charged to nobody, since it serves all later searches too.
        lane = self._lanes.get(key, first.ticket)
        with timeline.charged_to(self._account(turn, [first])):
            if self._lacks_text(first):
                self._encode_waiting_prompts(first, lane.slots)
            rows = self._stepper.seat(lane, turn.queue)
        if not rows:
            return

        batch = lane.batcher.next_batch(rows)
        futures = [row.future for row in batch]
        with timeline.charged_to(self._account(turn, batch)), self._worker.failing(*futures):
            self._stepper.step(lane, batch)

    def _encode_waiting_prompts(self, first: Row, slots: int) -> None:
        rows = [work for work in self._scheduler.queue if isinstance(work, Row)]
        waiting = [row for row in rows if row.done == 0]
        prompts = [tokens for row in [first, *waiting] for tokens in row.tokens]
        self._encodings.encode_in_one_visit(prompts, slots)

    def _run_job(self, job: Work, turn: Turn) -> None:
        self._scheduler.remove(job)
        job.ticket.begin()
        charged = self._worker.timeline.charged_to(self._account(turn, [job]))
        if isinstance(job, ScoreJob):
            with charged:
                self._evaluator.score(job.frames, job.prompt, job.future)
            return

        assert isinstance(job, DecodeJob)
        decoder = self._lanes.decoder(job.key.geometry, job.ticket)
        with charged:
            if job.prompt is None:
                self._evaluator.decode(decoder, job.state, job.preview, job.future)
            else:
                self._evaluator.evaluate(decoder, job.state, job.prompt, job.preview, job.future)

    def _evaluate_in_one_visit(self, turn: Turn) -> None:
        """All videos are decoded first, because the decoder and the reward may not fit together."""
        failing = self._worker.failing
        jobs = [job for job in turn.queue if isinstance(job, DecodeJob) and job.is_gathered]
        videos = {}
        with self._worker.timeline.charged_to(self._account(turn, jobs)):
            for job in jobs:
                self._scheduler.remove(job)
                with failing(job.future):
                    decoder = self._lanes.decoder(job.key.geometry, job.ticket)
                    videos[job] = self._evaluator.decode_for_later(decoder, job.state, job.preview)

            with failing(*[job.future for job in videos]), self._evaluator.visit_of_the_reward():
                for job, video in videos.items():
                    assert job.prompt is not None
                    with failing(job.future):
                        self._evaluator.score_later(video, job.prompt, job.future)

    def _account(self, turn: Turn, served: Sequence[Work]) -> "_Account":
        return _Account(self._scheduler, [work.ticket for work in served], turn.is_short)


class _Account:
    """Shares the seconds of a turn equally among the requests that it served."""

    def __init__(self, scheduler: Scheduler, tickets: list[Ticket], is_short: bool) -> None:
        self._scheduler = scheduler
        self._tickets = tickets
        self._is_short = is_short

    def __call__(self, seconds: float) -> None:
        self._scheduler.charge(seconds, self._is_short)
        for ticket in self._tickets:
            ticket.device_seconds += seconds / len(self._tickets)
