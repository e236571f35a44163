"""A job's life in a running server: its queue, its cancellation, its expiry, restarts and faults."""

import errno
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gears_bench.serving.client import Client
from gears_engine import DeviceError, Diagnosis
from gears_engine.mini import MiniReward
from gears_engine.runs.report import write_report
from gears_engine.server import job_files as job_files_module
from gears_engine.server import supervisor
from gears_engine.server.limits import Limits
from tests.support.served import PROMPT, WAIT, Gate, eventually, job_files, served, small_engine

HELD = "a held circle"


def metrics_of(server):
    families = text_string_to_metric_families(server.get("/metrics").body.decode())
    samples = [sample for family in families for sample in family.samples]
    return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


def on_its_own_connection(server, method, path, fields=None, headers=None):
    with closing(Client(server.url)) as client:
        return client.send(method, path, fields, headers)


def test_deleting_stops_the_search_and_wakes_those_who_wait(server, gate):
    job_id = server.start(HELD)
    eventually(lambda: gate.waiting)
    assert server.get(f"/v1/videos/{job_id}?wait=0.05").json()["status"] == "in_progress"
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(on_its_own_connection, server, "GET", f"/v1/videos/{job_id}?wait=300")
        eventually(lambda: server.service.jobs.table.get(job_id).search.waiters)
        server.delete(job_id)
        assert waiting.result(WAIT).status == 404
    eventually(lambda: not gate.waiting)
    assert job_files(server.folder) == []


def test_a_short_job_does_not_wait_for_a_queue_of_searches(server, gate):
    searches = [server.start(HELD, seed=seed) for seed in range(6)]
    assert server.make(method="base")["status"] == "completed"
    assert [server.job(job_id)["status"] for job_id in searches[2:]] == ["queued"] * 4


def test_a_job_needs_a_thread_for_its_events_only_if_it_keeps_candidates(server, gate):
    def event_threads():
        return {thread for thread in threading.enumerate() if thread.name == "gears-events"} - earlier

    earlier = set(threading.enumerate())
    job_id = server.start(HELD)
    eventually(lambda: len(server.job(job_id)["candidates"]) == 2)
    assert (server.job(job_id)["progress"], len(event_threads())) == (50, 0)
    server.start(HELD, keep_candidates=True)
    eventually(lambda: len(event_threads()) == 1)


def test_a_time_limit_gives_the_best_so_far(server, gate):
    job = server.make(HELD, time_limit=0.3)
    assert (job["status"], job["cut_short"]) == ("completed", True)
    assert job["scores"]["total"] == max(candidate["scores"]["total"] for candidate in job["candidates"])


def test_a_full_queue_refuses_new_jobs_but_not_a_repeated_one(engine, gate, tmp_path):
    with served(engine, tmp_path, limits=Limits(queue=3)) as server, ThreadPoolExecutor(8) as threads:

        def post(key):
            return on_its_own_connection(server, "POST", "/v1/videos", {"prompt": HELD}, {"Idempotency-Key": key})

        first = list(threads.map(post, ["same"] * 8))
        assert len({reply.checked().json()["id"] for reply in first}) == 1
        others = list(threads.map(post, "abcdefgh"))
        assert sorted(reply.status for reply in others) == [200] * 2 + [429] * 6
        assert post("same").json()["id"] == first[0].json()["id"]

        server.delete(first[0].json()["id"])
        assert post("same").checked().json()["id"] != first[0].json()["id"]


def test_a_restart_keeps_jobs_keys_and_endings(engine, gate, tmp_path):
    key = {"Idempotency-Key": "order 17"}
    with served(engine, tmp_path) as server:
        ended = [server.make(), server.make("a broken circle")]
        held = server.send("POST", "/v1/videos", {"prompt": HELD, "steps": 3}, key).json()
        eventually(lambda: gate.waiting)

    gate.release()
    with served(engine, tmp_path) as server:
        assert server.send("POST", "/v1/videos", {"steps": "3", "prompt": HELD}, key).json()["id"] == held["id"]
        assert server.send("POST", "/v1/videos", {"prompt": HELD}, key).status == 422
        resumed = server.wait(held["id"])
        assert resumed["scores"]["total"] == engine.generate(HELD, steps=3).scores.total
        assert server.all_jobs() == [*ended, resumed]
    assert HELD in write_report(tmp_path).read_text()


def test_a_restart_does_not_ask_the_mllm_again(engine, gate, tmp_path, monkeypatch):
    asked = []

    async def answer_the_first_question(case, diagnose=gate.diagnose):
        asked.append(case.seed)
        return Diagnosis(f"{case.prompt}, sharp") if case.seed == asked[0] else await diagnose(case)

    monkeypatch.setattr(gate, "diagnose", answer_the_first_question)
    with served(engine, tmp_path) as server:
        job_id = server.start(HELD)
        eventually(lambda: gate.waiting and list(tmp_path.glob(".journal/*/[!.]*")))
    gate.release()
    with served(engine, tmp_path) as server:
        assert server.wait(job_id)["status"] == "completed"
    assert asked.count(asked[0]) == 1


def test_jobs_expire_only_after_their_end(engine, gate, tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_CHORE_SECONDS", 0.01)
    with served(engine, tmp_path) as server:
        old, recent = server.make(method="base"), server.make(method="base")
    file = tmp_path / "jobs" / f"{old['id']}.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "ended_at": time.time() - 3601}))

    with served(engine, tmp_path, expire_after=3600) as server:
        (job,) = server.all_jobs()
        assert job["id"] == recent["id"]
        assert job["expires_at"] - job["completed_at"] in (3600, 3601)

    with served(engine, tmp_path, expire_after=0.05) as server:
        held = server.start(HELD)
        server.start(method="base")
        eventually(lambda: job_files(tmp_path) == [f"jobs/{held}.json"])
        assert [job["id"] for job in server.all_jobs()] == [held]


def test_a_video_that_changed_on_the_disk_is_not_served(server):
    job = server.make(method="base")
    (video,) = (server.folder / "videos").iterdir()
    video.write_bytes(video.read_bytes()[:-1])
    reply = server.get(f"/v1/videos/{job['id']}/content")
    assert reply.status == 410
    assert str(server.folder) not in reply.body.decode()

    other = server.make(method="base")
    (server.folder / "jobs" / f"{job['id']}.json").write_text("{")
    assert server.all_jobs() == [other]
    server.delete(job["id"])
    assert not video.exists()


def test_the_metrics_count_each_kind_of_job(server, gate):
    completed = server.make()
    server.make("a broken circle")
    server.delete(server.start(HELD))
    server.delete(completed["id"])
    server.send("POST", "/v1/videos", {"no such field": 1})
    held = [server.start(HELD) for _ in range(3)]
    eventually(lambda: server.job(held[1])["status"] == "in_progress")

    expected = {
        "gears_jobs_accepted_total": 6,
        "gears_jobs_ended_total completed": 1,
        "gears_jobs_ended_total failed": 1,
        "gears_jobs_ended_total cancelled": 1,
        "gears_jobs in_progress": 2,
        "gears_jobs queued": 1,
        "gears_nfe_total": completed["nfe"],
        "gears_job_seconds_count": 1,
        "gears_requests_refused_total unknown_parameter": 1,
        "gears_healthy": 1,
    }
    found = metrics_of(server)
    assert {name: found[name] for name in expected} == expected


def test_jobs_outlast_an_mllm_that_is_down(server, gate, monkeypatch):
    monkeypatch.setattr(supervisor, "FIRST_PAUSE_SECONDS", 0.01)
    gate.is_down = True
    job_id = server.start()
    eventually(lambda: server.get("/health").status == 503)
    assert "inside.invalid" not in server.get("/health").body.decode()
    assert server.make(method="base")["status"] == "completed"

    gate.is_down = False
    assert server.wait(job_id)["status"] == "completed"
    assert server.get("/health").json() == {"status": "ok"}


def test_a_full_disk_refuses_new_jobs_and_loses_no_ending(engine, gate, tmp_path, monkeypatch):
    def full(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    with served(engine, tmp_path) as server, monkeypatch.context() as patch:
        job_id = server.start(HELD)
        patch.setattr(job_files_module, "write_whole", full)
        assert server.send("POST", "/v1/videos", {"prompt": PROMPT}).status == 507
        gate.release()
        assert server.wait(job_id)["status"] == "completed"
        video = server.download(job_id)

    with served(engine, tmp_path) as server:
        assert [job["status"] for job in server.all_jobs()] == ["completed"]
        assert server.download(job_id) == video


class Poisoned(MiniReward):
    """Scoring a prompt with "poison" in it breaks the device."""

    def score(self, video, prompt, fps):
        if "poison" in prompt:
            raise DeviceError("CUDA error: an illegal memory access was encountered")
        return super().score(video, prompt, fps)


@pytest.mark.timeout(180)
def test_after_a_device_fault_health_fails_and_only_the_job_that_repeats_it_is_lost(tmp_path):
    gate = Gate()

    def restarted():
        return small_engine(reward=Poisoned(), diagnoser=gate)

    with restarted() as engine, served(engine, tmp_path) as server:
        finished = server.make(method="base")["id"]
        bystander = server.start(HELD)
        eventually(lambda: gate.waiting)
        poison = server.start("a poison circle")
        eventually(lambda: server.get("/health").status == 503)
        assert server.send("POST", "/v1/videos", {"prompt": PROMPT}).json()["error"]["code"] == "engine_fault"
        assert metrics_of(server)["gears_healthy"] == 0
        assert server.download(finished)

    with restarted() as engine, served(engine, tmp_path) as server:
        newcomer = server.start(method="base")
        eventually(lambda: gate.waiting)
        assert server.job(poison)["status"] == server.job(newcomer)["status"] == "queued"
        gate.release()
        assert server.wait(bystander)["status"] == "completed"
        assert server.wait(poison)["error"]["code"] == "engine_fault"

    with restarted() as engine, served(engine, tmp_path) as server:
        assert server.wait(newcomer)["status"] == "completed"
        assert server.job(poison)["status"] == "failed"
        assert server.get("/health").status == 200
