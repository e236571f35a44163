"""The order of work, on a simulated device on which each piece takes a second."""

import itertools
from concurrent.futures import Future

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gears_engine.runtime.scheduler import Scheduler, Work
from gears_engine.runtime.ticket import Ticket

HIGH, LOW, DECODE = 0, 1, None
DRAFT = [HIGH, HIGH, LOW, LOW, DECODE]
REPAIR = [LOW, DECODE]
ONE_SAMPLE = [[DRAFT]]
SEARCH = [[DRAFT] * 6, [REPAIR] * 2, [REPAIR] * 2]
"""Stages of chains. A chain's pieces follow each other, and a stage waits for the one before."""


def length(stages):
    return sum(len(chain) for stage in stages for chain in stage)


class Device:
    def __init__(self, swaps_experts=False):
        self.scheduler = Scheduler()
        self.absent = {LOW} if swaps_experts else set()
        self.now = 0
        self.swaps = 0
        self.ended = {}
        self._arrivals = itertools.count()
        self._rest_of_chain = {}
        self._later_stages = {}

    def submit(self, stages):
        ticket = Ticket(next(self._arrivals), seconds=length(stages))
        self._later_stages[ticket] = list(stages)
        self._start_next_stage(ticket)
        return ticket

    def tick(self):
        turn = self.scheduler.next_turn(self.absent)
        work = turn.queue[0]
        if work.expert in self.absent:
            self.absent = {1 - work.expert}
            self.swaps += 1
            self.scheduler.note_swap()
        self.now += 1
        self.scheduler.charge(1, turn.is_short)
        work.future.set_result(None)

        rest = self._rest_of_chain.pop(work)
        if rest:
            self._add(work.ticket, work.rank, rest)
        elif all(other.ticket is not work.ticket for other in self._rest_of_chain):
            self._start_next_stage(work.ticket)

    def run_until_the_end_of(self, *tickets):
        while not all(ticket in self.ended for ticket in tickets):
            self.tick()

    def _start_next_stage(self, ticket):
        if not self._later_stages[ticket]:
            self.ended[ticket] = self.now
            return
        for rank, chain in enumerate(self._later_stages[ticket].pop(0)):
            self._add(ticket, rank, chain)

    def _add(self, ticket, rank, chain):
        work = Work(ticket=ticket, future=Future(), expert=chain[0], rank=rank)
        self._rest_of_chain[work] = chain[1:]
        self.scheduler.add(work)


def test_searches_of_one_length_end_in_order_and_at_even_intervals():
    device = Device()
    tickets = [device.submit(SEARCH) for _ in range(4)]
    device.run_until_the_end_of(*tickets)
    assert [device.ended[ticket] for ticket in tickets] == [38, 76, 114, 152]


def test_within_a_search_decodes_go_first_and_then_the_lowest_rank():
    scheduler = Scheduler()
    ticket = Ticket(0)
    kinds = [(HIGH, 3), (LOW, 0), (DECODE, 0), (HIGH, 0)]
    work = [Work(ticket=ticket, future=Future(), expert=expert, rank=rank) for expert, rank in kinds]
    for each in work:
        scheduler.add(each)
    assert scheduler.next_turn().queue == [work[2], work[1], work[3], work[0]]


@pytest.mark.parametrize("swaps_experts", [False, True])
def test_one_sample_behind_six_searches_takes_no_longer_than_alone_whenever_it_comes(swaps_experts):
    for delay in range(0, 5 * length(SEARCH), 3):
        device = Device(swaps_experts)
        for _ in range(6):
            device.submit(SEARCH)
        for _ in range(delay):
            device.tick()
        sample = device.submit(ONE_SAMPLE)
        device.run_until_the_end_of(sample)
        assert device.now - delay == length(ONE_SAMPLE)


@pytest.mark.parametrize("swaps_experts", [False, True])
@pytest.mark.parametrize("newcomer", [ONE_SAMPLE, SEARCH], ids=["short", "long"])
def test_a_flood_of_newcomers_starves_no_search(swaps_experts, newcomer):
    device = Device(swaps_experts)
    search = device.submit(SEARCH)
    while search not in device.ended:
        device.submit(newcomer)
        device.tick()
        assert device.now < 8 * length(SEARCH)


def test_under_a_flood_of_short_searches_the_oldest_keeps_a_third_of_the_device():
    device = Device()
    long_search = SEARCH * 10
    search = device.submit(long_search)
    while search not in device.ended:
        if device.now % 4 == 0:
            device.submit(ONE_SAMPLE)
        device.tick()
    assert 2.5 < device.now / length(long_search) <= 3.5


@pytest.mark.parametrize("searches", [1, 6])
def test_searches_that_come_together_share_one_swap(searches):
    device = Device(swaps_experts=True)
    device.run_until_the_end_of(*[device.submit(SEARCH) for _ in range(searches)])
    assert device.swaps == 1


@given(st.lists(st.integers(0, 60), min_size=1, max_size=8))
def test_searches_need_at_most_two_swaps_each_whenever_they_come(gaps):
    device = Device(swaps_experts=True)
    tickets = []
    for gap in gaps:
        tickets.append(device.submit(SEARCH))
        for _ in range(gap):
            if len(device.ended) < len(tickets):
                device.tick()
    device.run_until_the_end_of(*tickets)
    assert device.swaps <= 2 * len(tickets) - 1


def test_gathered_work_waits_for_the_rollouts_of_its_own_search_only():
    scheduler = Scheduler()
    first, second = Ticket(0), Ticket(1)
    rollout = Work(ticket=first, future=Future(), expert=HIGH)
    held, free = (Work(ticket=ticket, future=Future(), is_gathered=True) for ticket in (first, second))
    for work in (rollout, held, free):
        scheduler.add(work)
    assert scheduler.next_turn().queue == [free, rollout]
    rollout.future.cancel()
    assert scheduler.next_turn().queue == [held, free]
