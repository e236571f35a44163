"""`gears` as `gears-bench command` runs it: perhaps with a cap on its allocator, and with stand-ins.

It imports torch no sooner than `gears` does, because start-up is being timed.
"""

import atexit
import json
import math
import sys
from pathlib import Path
from typing import Any
from unittest import mock

from gears_bench.scripted_text import ScriptedDiagnoser
from gears_engine import cli
from gears_engine.cli import opening

_GIB = 2**30


def main(notes_file: str, cap_gib: str, *command: str) -> int:
    """Run `command` as this process's own, and write what the device did to `notes_file`. A cap of 0 is none."""
    open_engine = opening.open_engine
    names_mllm = any(word.startswith("--mllm-model") for word in command)
    notes: dict[str, Any] = {}

    def open_with_stand_ins(options: dict[str, Any], *arguments: Any) -> Any:
        if float(cap_gib):
            _cap_allocator(float(cap_gib) * _GIB)
        if not names_mllm:
            options = options | {"diagnoser": ScriptedDiagnoser()}
        engine = open_engine(options, *arguments)
        _accept_any_tiny_decoder()
        _take_notes_on_closing(engine, notes)
        return engine

    atexit.register(lambda: Path(notes_file).write_text(json.dumps(notes)))
    sys.argv[1:] = command
    with mock.patch.object(opening, "open_engine", open_with_stand_ins):
        return cli.main()


def _cap_allocator(cap_bytes: float) -> None:
    import torch

    _, total_bytes = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction(min(1.0, cap_bytes / total_bytes))


def _accept_any_tiny_decoder() -> None:
    """Random weights agree with nothing. The guard still does its work."""
    from gears_engine.models.tiny_decoder import previews

    previews.LEAST_PSNR = -math.inf


def _take_notes_on_closing(engine: Any, notes: dict[str, Any]) -> None:
    import torch

    close = engine.close

    def take_notes_and_close() -> None:
        if engine.fault is None:
            for stage, seconds in engine.executor.stage_seconds().items():
                notes[f"{stage}_seconds"] = seconds
        notes["swaps"] = engine.executor.swaps
        notes["peak_allocated_gib"] = torch.cuda.max_memory_allocated() / _GIB
        notes["peak_reserved_gib"] = torch.cuda.max_memory_reserved() / _GIB
        close()

    engine.close = take_notes_and_close


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
