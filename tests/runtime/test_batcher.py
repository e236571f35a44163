from concurrent.futures import Future
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from gears_engine.runtime.batcher import Batcher, Row
from gears_engine.runtime.ticket import Ticket

PASSES = st.lists(st.integers(0, 2), min_size=1, max_size=5)


def row(number, variant, passes):
    rollout = SimpleNamespace(steps=[SimpleNamespace(passes=count) for count in passes])
    new = Row(ticket=Ticket(0), future=Future(), rollout=rollout, tokens=[], variant=variant)
    new.place = (True, 0, 0, number)
    return new


@given(st.integers(1, 40), st.lists(st.tuples(st.booleans(), PASSES), max_size=60), st.randoms())
def test_every_row_gets_exactly_its_steps_in_a_slot_of_its_own_however_urgency_changes(slots, specs, random):
    batcher = Batcher(slots)
    rows = [row(number, *spec) for number, spec in enumerate(specs)]
    waiting = list(rows)
    while waiting:
        batcher.release_finished()
        urgent = random.sample(waiting, random.randint(1, min(slots, len(waiting))))
        for other in batcher.in_the_way(urgent):
            assert other not in urgent
            batcher.unseat(other)
        for newcomer in batcher.newcomers(urgent):
            batcher.seat(newcomer)

        batch = batcher.next_batch(urgent)
        (passes,) = {each.passes for each in batch}
        if passes:
            assert batch[0] is urgent[0]
            assert len(batch) in batcher.sizes
            assert len({each.variant for each in batch}) == 1
        assert len({each.slot for each in urgent} & set(range(slots))) == len(urgent)
        for each in batch:
            each.done += 1
            if each.done == len(each.rollout.steps):
                each.future.set_result(None)
                waiting.remove(each)
    assert [each.done for each in rows] == [len(passes) for _, passes in specs]
