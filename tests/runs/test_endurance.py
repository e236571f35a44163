"""Long runs, and machines that lack things."""

import gc
import importlib.util
import json
import os
import struct
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from gears_engine import Diagnoser, Diagnosis, Item, Result
from gears_engine.core import files
from gears_engine.runs import journal
from gears_engine.runs.folder import RunFolder
from gears_engine.runtime.batcher import Row
from gears_engine.runtime.lanes import Lanes
from gears_engine.startup import compile_cache

CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


class Forgetful(Diagnoser):
    async def diagnose(self, case):
        return Diagnosis(f"{case.prompt}, {case.seed}")


def test_nothing_piles_up_over_many_searches(open_engine, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "WORTH_FLOPS", 0)
    engine = open_engine(diagnoser=Forgetful(), size=(16, 16), frames=1, steps=2, population=2, checkpoints=(1, 0.9))

    def alive_after(numbers):
        items = (Item(f"clip {number}", 42) for number in numbers)
        for result in engine.generate_many(items, ordered=False, journals=folder.journal):
            folder.add(result)
        del result
        engine.executor.stage_seconds()
        gc.collect()
        kinds = Counter(kind for kind in map(type, gc.get_objects()) if kind in (torch.Tensor, Result, Row, Future))
        return kinds + Counter(threads=threading.active_count(), files=len(list(Path("/dev/fd").iterdir())))

    with RunFolder(tmp_path) as folder:
        early, late = alive_after(range(20)), alive_after(range(20, 80))
    assert max((late - early).values(), default=0) <= 3, late - early
    assert list(tmp_path.glob(".journal/*")) == []


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A machine on which no cache is chosen and nothing can be made in the home folder. Returns its /tmp."""
    (tmp_path / "home").touch()
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for variable in (*CACHES, "TRITON_HOME", "GEARS_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, "")
    return tmp_path / "tmp"


def test_an_engine_keeps_its_caches_on_the_node(open_engine, node):
    open_engine()
    assert all(Path(place).is_relative_to(node) for place in (files.cache_folder(), *map(os.environ.get, CACHES)))


def test_eight_cold_starts_at_once_share_one_private_folder(node):
    with ThreadPoolExecutor(8) as threads:
        (folder,) = set(threads.map(lambda _: files.node_folder(), range(8)))
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    assert files.node_folder() != folder


def test_a_chosen_cache_is_used_if_it_can_be_written_to(node, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TRITON_HOME", str(tmp_path / "scratch"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "home" / "cache"))
    triton, inductor = compile_cache.place_caches()
    assert triton.is_relative_to(tmp_path / "scratch") and inductor.is_relative_to(node)
    assert "Cannot write to TORCHINDUCTOR_CACHE_DIR" in caplog.text


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize(("name", "size"), [("k.json", 5), ("k.cubin", 0), ("k.cubin", 150)])
def test_triton_misses_a_truncated_entry_and_finds_a_whole_one(node, name, size):
    from triton.runtime.cache import get_cache_manager

    compile_cache.place_caches()
    cache = get_cache_manager("ab" * 32)
    cubin = struct.pack("<32s2Q6x4H", b"\x7fELF\x02", 0, 64, 0, 0, 64, 2).ljust(192, b"\0")
    group = {"k.json": cache.put(json.dumps({"name": "k"}), "k.json"), "k.cubin": cache.put(cubin, "k.cubin")}
    cache.put_group("k.json", group)
    cache.put(b"another format" * 9, "other.so")
    compile_cache.place_caches()
    assert cache.get_file("other.so")
    assert cache.get_group("k.json") == group and Path(group[name]).is_relative_to(node)
    os.truncate(group[name], size)
    compile_cache.place_caches()
    assert cache.get_group("k.json") is None


def test_a_compile_that_fails_on_its_cache_is_repeated_with_an_empty_one(open_engine, node, monkeypatch, caplog):
    def warm_up(*arguments, original=Lanes._open):
        if os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(damaged):
            raise SyntaxError("unexpected end of file")
        return original(*arguments)

    _, damaged = compile_cache.place_caches()
    monkeypatch.setattr(Lanes, "_open", warm_up)
    assert open_engine(method="base").generate("a koala").nfe == 20
    assert "unexpected end of file" in caplog.text


def test_the_quick_start_needs_no_triton_compiler_ffmpeg_flash_attn_or_home(tmp_path):
    (tmp_path / "flash_attn.py").write_text("raise ImportError('built for another torch')")
    (tmp_path / "flash_attn-2.8.3.dist-info").mkdir()
    (tmp_path / "flash_attn-2.8.3.dist-info" / "METADATA").write_text("Name: flash-attn\nVersion: 2.8.3\n")
    (tmp_path / "flash_attn-2.8.3.dist-info" / "top_level.txt").write_text("flash_attn")
    (tmp_path / "home").touch()
    program = "import sys; sys.modules.update(triton=None, torchao=None, ray=None); import gears_engine.__main__"
    command = ["generate", "a red circle moving right", "--model=mini", "--steps=2", "--frames=5", "--out=run"]
    environment = {"PATH": "", "HOME": str(tmp_path / "home"), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(
        [sys.executable, "-c", program, *command], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert "Running on cpu in float32 with sdpa attention" in run.stderr
    assert len(list(tmp_path.glob("run/videos/*.mp4"))) == 1
