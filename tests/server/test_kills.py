"""A kill before every single change to the disk, races with a commit, and real kills of a real server."""

import json
import os
import shutil
from collections import Counter
from concurrent.futures import Future
from contextlib import contextmanager
from unittest import mock

import gears_bench.cli
from gears_engine import Item, SearchError
from gears_engine.runs import runner
from gears_engine.runs.folder import RunFolder
from gears_engine.runs.results import every_record
from gears_engine.server.job_files import JobFiles, new_job_id
from gears_engine.server.jobs import Jobs
from gears_engine.server.orders import Order, Plan
from gears_engine.startup.background import finished, in_background
from tests.support.served import WAIT, eventually, job_files, png
from tests.support.stub_worker import result

SHARED = png()
IMAGES = {"kept": SHARED, "cancelled": SHARED, "deleted": png((0, 0, 255)), "broken": None}


class InstantEngine:
    def __init__(self):
        self.environment = {"device": "a script"}
        self.ready = finished(None)
        self.searched = []

    def window(self):
        return 2

    def submit(self, item, journal, on_event):
        self.searched.append(item.prompt)
        if item.prompt == "broken":
            search = Future()
            search.set_exception(SearchError("no video"))
            return search
        journal.write("draft", b"some work")
        return finished(result(item))


@contextmanager
def opened(out):
    engine = InstantEngine()
    with RunFolder(out) as folder:
        yield engine, Jobs(engine, folder, max_queue=10, expire_after=None)


def accept(jobs, prompt):
    order = Order(Item(prompt, 1, image=IMAGES[prompt]), {}, Plan((16, 16), 5, "gears", False, 1.0))
    return jobs.accept(order, key=prompt)["id"]


def statuses(jobs):
    found, _ = jobs.table.page(after=None, limit=10, newest_first=False)
    records = [jobs.record_of(job) for job in found]
    assert len({record["item"]["prompt"] for record in records}) == len(records)
    return {record["item"]["prompt"]: "completed" if record["result"] else record["error"] for record in records}


@contextmanager
def before_each_change(action):
    is_acting = False

    def watched(function):
        def change(*arguments, **keywords):
            nonlocal is_acting
            if not is_acting:
                is_acting = True
                action()
                is_acting = False
            return function(*arguments, **keywords)

        return change

    with mock.patch.multiple(os, **{name: watched(getattr(os, name)) for name in ("fsync", "replace", "unlink")}):
        yield


def test_a_kill_at_any_moment_loses_no_job_repeats_none_and_revives_none(tmp_path):
    out = tmp_path / "run"
    told = {}
    kills = []

    def kill():
        copy = shutil.copytree(out, tmp_path / f"kill-{len(kills)}")
        kills.append((copy, dict(told)))

    def delete(prompt):
        told[prompt] = "being deleted"
        jobs.delete(ids[prompt])
        told[prompt] = "deleted"

    with opened(out) as (_, jobs), before_each_change(kill):
        ids = {}
        for prompt in IMAGES:
            ids[prompt] = accept(jobs, prompt)
            told[prompt] = "accepted"
        delete("cancelled")
        jobs.runner.run()
        delete("deleted")
        kill()
    assert len(kills) > 50

    endings = {"broken": {"code": "search_failed", "message": "no video"}}
    for folder, told in kills:
        ended_before = [record["prompt"] for record in every_record(folder)]
        ended_before += ["broken"] * len(list(folder.glob("failures/*.json")))
        with opened(folder) as (engine, jobs):
            # Each client that got no answer asks again.
            for prompt in IMAGES:
                if prompt not in told:
                    accept(jobs, prompt)
                elif told[prompt] == "being deleted" and jobs.table.get(ids[prompt]):
                    jobs.delete(ids[prompt])
            jobs.runner.run()

            alive = [prompt for prompt in IMAGES if told.get(prompt, "accepted") == "accepted"]
            assert statuses(jobs) == {prompt: endings.get(prompt, "completed") for prompt in alive}, folder
            assert all(jobs.table.get(ids[prompt]) for prompt in alive if prompt in told)
            assert Counter(engine.searched) == Counter(set(alive) - set(ended_before))

            completed = [prompt for prompt in alive if prompt != "broken"]
            assert Counter(record["prompt"] for record in every_record(folder)) == Counter(completed)
            expected = {
                "jobs": len(alive),
                "videos": len(completed),
                "failures": 1,
                "images": 2 * len({IMAGES[prompt] for prompt in completed}),
            }
            assert Counter(path.split("/")[0] for path in job_files(folder)) == expected, folder


def test_a_job_that_is_deleted_while_its_video_is_encoded_stays_deleted(tmp_path, monkeypatch):
    with opened(tmp_path) as (_, jobs):
        job_id = accept(jobs, "kept")

        def delete_and_pack(found, pack=runner.pack):
            jobs.delete(job_id)
            return pack(found)

        monkeypatch.setattr(runner, "pack", delete_and_pack)
        jobs.runner.run()
    assert job_files(tmp_path) == list(every_record(tmp_path)) == []


def test_a_job_that_is_deleted_while_its_ending_is_written_stays_deleted(tmp_path, monkeypatch):
    out = tmp_path / "run"
    with opened(out) as (_, jobs):
        job_id = accept(jobs, "kept")
        deletions = []

        def delete_and_write(files, record, write=JobFiles.write):
            deletions.append(in_background(lambda: jobs.delete(job_id), "deleting"))
            eventually(lambda: jobs.table.get(job_id) is None)
            write(files, record)
            shutil.copytree(out, tmp_path / "killed")

        monkeypatch.setattr(JobFiles, "write", delete_and_write)
        jobs.runner.run()
        deletions[0].result(WAIT)

    with opened(tmp_path / "killed") as (_, jobs):
        assert statuses(jobs) == {}
    for folder in (out, tmp_path / "killed"):
        assert job_files(folder) == list(every_record(folder)) == []


def test_a_job_whose_image_has_gone_fails_alone(tmp_path):
    with opened(tmp_path) as (_, jobs):
        accept(jobs, "kept")
        shutil.rmtree(tmp_path / "images")
        accept(jobs, "deleted")
    with opened(tmp_path) as (_, jobs):
        jobs.runner.run()
        assert "does not exist" in statuses(jobs)["kept"]["message"]
        assert statuses(jobs)["deleted"] == "completed"


def test_ids_keep_their_order_when_the_clock_goes_back(monkeypatch):
    first = new_job_id(after=None)
    monkeypatch.setattr("time.time_ns", lambda: 0)
    second = new_job_id(after=first)
    assert first < second < new_job_id(after=second)


def test_a_killed_server_ends_each_job_once_with_the_video_of_gears_generate(capsys):
    small = ["--device=cpu", "--steps=3", "--frames=5", "--size=32x32", "--population=2"]
    status = gears_bench.cli.main(["soak", "--jobs=20", "--clients=8", "--kills=1", "--json", *small])
    figures = json.loads(capsys.readouterr().out)
    assert (status, figures["faults"]) == (0, [])
    assert (figures["accepted"], figures["cancelled"], figures["downloaded"]) == (20, 3, 17)
    assert figures["unfinished_at_each_kill"][0] > 0
