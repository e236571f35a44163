"""A small client of the video API. It imports no torch, so a process of clients starts at once."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from http.client import HTTPConnection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from gears_engine.core.errors import GearsError
from gears_engine.core.items import Item

Fields = dict[str, Any]

_TIMEOUT_SECONDS = 330
_LONGEST_WAIT_SECONDS = 300


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)

    def checked(self) -> Reply:
        if self.status != 200:
            raise GearsError(f"the server answered {self.status}: {self.body.decode(errors='replace').strip()}")
        return self


def fields_for(item: Item) -> Fields:
    fields: Fields = {"prompt": item.prompt, "seed": item.seed, "negative_prompt": item.negative_prompt}
    if item.image is not None:
        encoded = base64.b64encode(item.image.file_bytes()).decode()
        fields["input_reference"] = f"data:image/{item.image.format};base64,{encoded}"
    return fields


def has_ended(job: Fields) -> bool:
    return job["status"] in ("completed", "failed")


class Client:
    """One connection, for one thread."""

    def __init__(self, url: str, key: str | None = None) -> None:
        self.url = url
        self._connection = HTTPConnection(urlsplit(url).netloc, timeout=_TIMEOUT_SECONDS)
        self._headers = {"Content-Type": "application/json"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"

    def close(self) -> None:
        self._connection.close()

    def send(self, method: str, path: str, fields: Fields | None = None, headers: Fields | None = None) -> Reply:
        body = None if fields is None else json.dumps(fields).encode()
        self._connection.request(method, path, body, {**self._headers, **(headers or {})})
        response = self._connection.getresponse()
        return Reply(response.status, dict(response.getheaders()), response.read())

    def create(self, fields: Fields) -> Reply:
        return self.send("POST", "/v1/videos", fields).checked()

    def wait(self, job_id: str) -> Fields:
        """Have the server answer once the job has ended."""
        while True:
            job = self.send("GET", f"/v1/videos/{job_id}?wait={_LONGEST_WAIT_SECONDS}").checked().json()
            if has_ended(job):
                return job

    def download(self, job_id: str) -> bytes:
        return self.send("GET", f"/v1/videos/{job_id}/content").checked().body

    def delete(self, job_id: str) -> None:
        self.send("DELETE", f"/v1/videos/{job_id}").checked()

    def all_jobs(self) -> list[Fields]:
        page = self.send("GET", "/v1/videos?limit=100&order=asc").checked().json()
        jobs = page["data"]
        while page["has_more"]:
            page = self.send("GET", f"/v1/videos?limit=100&order=asc&after={page['last_id']}").checked().json()
            jobs += page["data"]
        return jobs
