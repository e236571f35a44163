"""Rows of the time table, against diffusers' own embedding."""

import pytest
import torch
from diffusers import WanTransformer3DModel

from gears_engine.models.wan import time_table
from gears_engine.models.wan.time_table import TimeTable
from tests.support.wan import randomise


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    shape = {"num_attention_heads": 1, "attention_head_dim": 16, "text_dim": 4, "ffn_dim": 4, "num_layers": 0}
    return randomise(WanTransformer3DModel(**shape)).requires_grad_(False)


def test_rows_stay_right_while_more_timesteps_pass_than_the_table_holds(module, monkeypatch):
    monkeypatch.setattr(time_table, "SPARE_ROWS", 3)
    table = TimeTable(module, torch.zeros(2, 16))
    addresses = (table.for_blocks.data_ptr(), table.for_output.data_ptr())
    choices = torch.tensor([1000, 937.5, 937, 833.25, 608.75, 300.5, 12.125, 0.5])
    generator = torch.Generator().manual_seed(0)
    for _ in range(40):
        batch = choices[torch.randint(len(choices), (3,), generator=generator)]
        rows = [table.row(timestep, 0) for timestep in batch.tolist()]
        time, for_blocks, _, _ = module.condition_embedder(batch, torch.zeros(1, 1, 4))
        torch.testing.assert_close(table.for_blocks[rows].flatten(1), for_blocks, atol=1e-4, rtol=0)
        torch.testing.assert_close(table.for_output[rows, 0], time, atol=1e-4, rtol=0)
    assert (table.for_blocks.data_ptr(), table.for_output.data_ptr()) == addresses
