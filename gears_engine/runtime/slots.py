"""How many candidates take a step together on a GPU."""

_BATCH_TOKENS = 32_768
"""Rows times tokens that fill an H100. More are no faster, and only make candidates finish later."""
_BATCH_TOKENS_WHEN_STREAMING = 49_152
"""A block's work must also outlast the next block's copy. This takes six half-size 480p drafts."""
_MAX_SLOTS = 64
_MAX_SLOT_BYTES = 2 * 2**30


def slot_count(*, tokens: int, slot_bytes: int, branches: int, streams_blocks: bool = False) -> int:
    """`tokens` are those of a latent, and `slot_bytes` what its prompt takes for each branch."""
    batch_tokens = _BATCH_TOKENS
    is_small = tokens * branches <= _BATCH_TOKENS // 4
    if streams_blocks and is_small:
        batch_tokens = _BATCH_TOKENS_WHEN_STREAMING
    rows_that_fill_the_gpu = batch_tokens // tokens
    rows_that_fit_in_memory = _MAX_SLOT_BYTES // slot_bytes
    candidates = min(rows_that_fill_the_gpu, rows_that_fit_in_memory) // branches
    return max(1, min(candidates, _MAX_SLOTS))
