import contextlib
import errno
import functools
import os
import random
import resource
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

from gears_engine import Diagnosis, Item, Tuning
from gears_engine.cli import main, request
from gears_engine.cli.commands import generate
from gears_engine.core.journal import Journal
from gears_engine.diagnosis import local
from gears_engine.mini import MiniReward
from gears_engine.runs import journal
from gears_engine.runs.layout import RESULTS
from gears_engine.runtime.lanes import Lanes
from tests.support.chat_server import HANG, ChatServer
from tests.support.plugins import Suffixer, same_result
from tests.support.runs import Run, contents, rewrite, tiny_flags, until

PROMPTS = ["a koala", "a panda", "a kite", "rain", "a fox", "a crab"]


@pytest.fixture(scope="module")
def command(tiny_wan):
    with ChatServer(rewrite) as server:
        yield lambda out, count=6: [
            *("generate", *PROMPTS[:count], f"--out={out}", f"--mllm-url={server.url}", *tiny_flags(tiny_wan))
        ]


@pytest.fixture(scope="module")
def uninterrupted(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    with Run(command(folder / "run"), folder / "log") as run:
        assert run.wait() == 0, run.output
    return contents(folder / "run")


@pytest.fixture
def attempt(monkeypatch):
    """Runs a search with a journal of `entries`. Returns its result and the device time by stage that it took."""
    monkeypatch.setattr(journal, "WORTH_FLOPS", 0)

    def attempt(engine, entries, item=Item("a koala"), **settings):  # noqa: B008
        before = engine.executor.stage_seconds().get("denoise", 0)
        result = engine.submit(item, journal=Journal(dict(entries), entries.__setitem__), **settings).result()
        return result, engine.executor.stage_seconds()["denoise"] > before

    return attempt


class Counted(Suffixer):
    refuses = False

    async def diagnose(self, case):
        prompt = (await super().diagnose(case)).prompt
        return Diagnosis(None if self.refuses else prompt, "refused" * self.refuses, 300, 20)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_journal_answers_a_search_as_the_device_and_the_mllm_did(open_engine, attempt, device):
    diagnoser, entries, passes = Counted(), {}, []
    engine = open_engine(device=device, diagnoser=diagnoser, tuning=Tuning(max_batch=1), steps=20)
    plain = engine.generate("a koala")
    first, _ = attempt(engine, entries)
    assert len(entries) == 12 + 4

    diagnoser.cases.clear()
    engine.executor.listen(lambda event: passes.append(event.passes))
    again, denoised = attempt(engine, entries)
    assert (denoised, diagnoser.cases, sum(passes)) == (False, [], plain.nfe)

    for key in sorted(entries)[::2]:
        entries[key] = entries[key][:-9]
    mended, denoised = attempt(engine, entries)
    assert denoised
    assert all(same_result(plain, other) and other.cost == plain.cost for other in (first, again, mended))


def test_a_journal_is_not_replayed_for_another_search(open_engine, attempt):
    engine, entries = open_engine(population=2), {}
    attempt(engine, entries)
    for item, settings in ((Item("a koala", 1), {}), (Item("a koala"), {"guidance": 2})):
        assert same_result(attempt(engine, dict(entries), item, **settings)[0], engine.generate(item, **settings))
    engine.environment["fingerprints"]["model"] = "newer"
    assert attempt(engine, entries, Item("a koala"))[1]


def test_a_fallback_is_asked_again_and_what_followed_from_it_is_redone(open_engine, attempt):
    diagnoser, entries = Counted(), {}
    engine = open_engine(diagnoser=diagnoser, population=2)
    diagnoser.refuses = True
    assert attempt(engine, entries)[0].fallbacks
    diagnoser.refuses = False
    assert same_result(attempt(engine, entries)[0], engine.generate("a koala"))


def test_cheap_rollouts_are_not_kept(open_engine):
    entries = {}
    open_engine(population=2).submit("a koala", journal=Journal({}, entries.__setitem__)).result()
    assert [entry[:9] for entry in entries.values()] == [b'["a koala'] * 2


def kill_at_write(count):
    """Die just before or after one of the calls that make a write last, where a timer would seldom strike."""

    def counted(function, *arguments):
        nonlocal count
        if (count := count - 2) == -2:
            os.kill(os.getpid(), signal.SIGKILL)
        function(*arguments)
        if count == -1:
            os.kill(os.getpid(), signal.SIGKILL)

    os.fsync, os.replace = functools.partial(counted, os.fsync), functools.partial(counted, os.replace)


def test_twenty_kills_and_a_torn_line_change_nothing(command, uninterrupted, tmp_path):
    out, chance, kills = tmp_path / "run", random.Random(0), 0
    while kills < 20 or out.exists():
        at_write = functools.partial(kill_at_write, chance.randrange(20)) if kills % 2 else None
        done = contents(out)
        with Run(command(out), tmp_path / "log", at_write) as run:
            until(lambda: "Running on" in run.output or not run.alive)
            run.wait(300 if at_write or kills == 20 else chance.uniform(0, 0.2))
        assert done.items() <= contents(out).items()
        if run.wait() == -signal.SIGKILL:
            kills += 1
            if kills == 10:
                with (out / RESULTS).open("a") as file:
                    file.write('{"prompt": "a ko')
            continue
        assert run.wait() == 0, run.output
        assert contents(out) == uninterrupted
        assert sorted(f"videos/{path.name}" for path in (out / "videos").iterdir()) == sorted(uninterrupted)
        assert list((out / ".journal").iterdir()) == []
        shutil.rmtree(out)  # A fast machine needs several runs for twenty kills.


def test_a_run_stopped_while_waiting_for_the_mllm_keeps_its_rollouts_and_replies(tiny_wan, tmp_path):
    out = tmp_path / "run"
    arguments = ["generate", "a koala", f"--out={out}", *tiny_flags(tiny_wan), "--checkpoints=1,0.6,0.3"]
    with (
        ChatServer(["a koala sways at the piano", HANG]) as server,
        Run([*arguments, f"--mllm-url={server.url}"], tmp_path / "log") as run,
    ):
        until(lambda: len(server.requests) == 2)
        os.killpg(run.pid, signal.SIGINT)
        assert run.wait(10) == 130
    assert "1 not done" in run.output
    assert len(list(out.glob(".journal/*/*"))) == 3 + 1 + 2
    with ChatServer(["a koala nods at the piano"]) as server:
        with Run([*arguments, f"--mllm-url={server.url}"], tmp_path / "log") as run:
            assert run.wait() == 0, run.output
        assert len(server.requests) == 1
    ((record, _),) = contents(out).values()
    assert record["mllm_calls"] == 2
    assert "a koala sways at the piano" in [candidate["prompt"] for candidate in record["candidates"]]


def stall(phase):
    import torch

    def busy(*_):
        print("stalled", file=sys.stderr, flush=True)
        while True:
            torch.ones(300, 300) @ torch.ones(300, 300)

    def deaf(*_):
        threading.Thread(target=threading.Event().wait).start()
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                busy()

    if phase == "diagnoser":
        program = "import sys, time; print('stalled', file=sys.stderr, flush=True); time.sleep(60)"
        local._WORKER = "-c", program
    elif phase == "download":
        request.describe = deaf
    else:
        Lanes._open = busy


def test_a_signal_stops_every_phase_in_ten_seconds_and_leaves_nothing_running(tiny_wan, tmp_path):
    with contextlib.ExitStack() as stack:
        runs = {}
        (tmp_path / "config.json").write_text("{}")  # Enough of an MLLM for its process to be started.
        for phase in ("diagnoser", "download", "warm-up"):
            diagnosis = f"--mllm-model={tmp_path}" if phase == "diagnoser" else "--no-diagnosis"
            arguments = ["generate", "a koala", f"--out={tmp_path / phase}", diagnosis, *tiny_flags(tiny_wan)]
            runs[phase] = stack.enter_context(
                Run(arguments, tmp_path / f"{phase}.log", functools.partial(stall, phase))
            )
        until(lambda: all("stalled" in run.output for run in runs.values()))
        assert len(runs["diagnoser"].descendants()) == 2
        deadline = time.monotonic() + 10
        for run in runs.values():
            os.kill(run.pid, signal.SIGTERM)
        for phase, run in runs.items():
            assert (phase, run.wait(deadline - time.monotonic()), run.descendants()) == (phase, 130, {})
            assert "Traceback" not in run.output


def limit_files(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_a_write_that_the_system_cuts_short_loses_nothing(command, uninterrupted, tmp_path):
    out = tmp_path / "run"
    with Run(command(out), tmp_path / "log", functools.partial(limit_files, 6000)) as run:
        assert run.wait() == 1
    assert "Finished items are kept" in run.output
    assert (out / RESULTS).stat().st_size == 6000
    kept = len(contents(out))
    with Run(command(out), tmp_path / "log") as run:
        assert run.wait() == 0
    assert f"{6 - kept} done, {kept} done earlier" in run.output
    assert kept and contents(out) == uninterrupted


def test_a_full_disk_ends_the_run_with_that_message(command, tmp_path, monkeypatch, capsys):
    def fsync(descriptor):
        if (tmp_path / RESULTS).exists() and (tmp_path / RESULTS).stat().st_size and synced:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if Path(f"/proc/self/fd/{descriptor}").resolve().name == RESULTS:
            synced.append(True)

    synced = []
    monkeypatch.setattr(os, "fsync", fsync)
    assert main(command(tmp_path, 3)) == 1
    *_, summary, _, last = capsys.readouterr().err.splitlines()
    assert "1 done" in summary and "2 not done" in summary
    assert "the disk is full" in last
    assert len(contents(tmp_path)) == 1
    assert list(tmp_path.rglob("*.partial")) == []


def test_a_bad_item_fails_alone_and_is_tried_again_by_the_next_run(command, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(MiniReward, "score", lambda self, video, prompt, fps: [1 / (prompt != "a panda")] * 3)
        assert main(command(tmp_path, 3)) == 1
    messages = capsys.readouterr().err
    assert "Failed: 'a panda'" in messages and "2 done, 0 done earlier, 1 failed" in messages
    assert main(command(tmp_path, 3)) == 0
    assert "1 done, 2 done earlier" in capsys.readouterr().err


def test_a_large_run_points_to_the_report_command(command, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(generate, "_QUICK_REPORT_BYTES", 100)
    assert main(command(tmp_path, 1)) == 0
    assert f"gears report {tmp_path}" in capsys.readouterr().err
    assert not (tmp_path / "report.html").exists()
