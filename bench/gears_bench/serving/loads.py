"""What the clients of `gears-bench serve` do. They run in a process of their own, as real ones would."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from gears_bench.serving.client import Client, Fields, has_ended

SEARCHES_AHEAD = 6
_GLANCE_SECONDS = 0.005


def make_all(url: str, requests: list[Fields], clients: int) -> tuple[float, list[str]]:
    """Each client creates, waits for and downloads a job at a time. Returns the seconds, and each video's SHA-256."""

    def make(fields: Fields) -> str:
        with closing(Client(url)) as client:
            job = client.wait(client.create(fields).json()["id"])
            return hashlib.sha256(client.download(job["id"])).hexdigest()

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        digests = list(threads.map(make, requests))
    return time.perf_counter() - started, digests


def time_one_sample(url: str, fields: Fields, ahead: list[Fields]) -> tuple[float, int]:
    """The seconds from asking for one sample to having its video, and how many searches `ahead` it left behind."""
    with closing(Client(url)) as client:
        searches = [client.create(each).json()["id"] for each in ahead]

        def state_of(job_id: str) -> Fields:
            return client.send("GET", f"/v1/videos/{job_id}").checked().json()

        while searches and state_of(searches[0])["status"] == "queued":
            time.sleep(_GLANCE_SECONDS)

        started = time.perf_counter()
        job_id = client.create({**fields, "method": "base"}).json()["id"]
        client.wait(job_id)
        client.download(job_id)
        seconds = time.perf_counter() - started

        overtaken = sum(not has_ended(state_of(each)) for each in searches)
        for each in reversed(searches):
            client.delete(each)
    return seconds, overtaken
