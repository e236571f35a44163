"""A rehearsal of Wan's pass runs few blocks, but must meet every kernel that the pass launches."""

from types import SimpleNamespace
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from gears_engine.models.wan import denoiser

KINDS = st.tuples(st.booleans(), st.booleans())
RUNS = st.lists(st.tuples(KINDS, st.integers(1, 12)), min_size=1, max_size=4)
TABLE_ENTRIES_IN_16_BYTES = 4


def blocks_run(kinds, is_rehearsal, hints=None):
    arithmetic = [SimpleNamespace(linears_8bit=linears, attention_8bit=attention) for linears, attention in kinds]
    model = SimpleNamespace(main_block_count=len(kinds), arithmetic=arithmetic, hints=hints)
    with mock.patch.object(denoiser, "is_rehearsal", lambda: is_rehearsal):
        return list(denoiser.WanDenoiser._blocks_to_run(SimpleNamespace(_model=model)))


def situations(kinds, blocks):
    """What a block's kernels depend on: its kind, that of the block before it, and its tables' alignment."""
    before = [None, *(kinds[index] for index in blocks)]
    found = {(before[place], kinds[index], index % TABLE_ENTRIES_IN_16_BYTES) for place, index in enumerate(blocks)}
    return found | {("last", kinds[blocks[-1]])}


@given(RUNS)
def test_a_rehearsal_meets_each_situation_of_a_pass(runs):
    kinds = [kind for kind, length in runs for _ in range(length)]
    every_block = blocks_run(kinds, is_rehearsal=False)
    assert every_block == list(range(len(kinds)))
    assert situations(kinds, blocks_run(kinds, is_rehearsal=True)) == situations(kinds, every_block)


def test_blocks_of_one_kind_are_left_out_unless_a_control_stream_joins_them():
    kinds = [(True, True)] * 30
    assert len(blocks_run(kinds, is_rehearsal=True)) == 5
    assert len(blocks_run(kinds, is_rehearsal=True, hints={20: "a hint"})) == 30
