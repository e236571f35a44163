"""What a request may say, how large it may be, and who may send it."""

import base64
import itertools
import json
import socket
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPResponse
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gears_engine.search import METHODS, planning
from gears_engine.server.fields import OWN_FIELDS, SYNONYMS, setting_options
from gears_engine.server.limits import Limits
from gears_engine.server.orders import Orders
from gears_engine.server.refusals import Refusal
from tests.support.served import PROMPT, WAIT, eventually, job_files, png, served, small_engine

FORM = "multipart/form-data; boundary=cut"


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def form(*parts):
    """Each part is what follows `name=` in its header, and its content."""
    heads = [f"--cut\r\nContent-Disposition: form-data; name={name}\r\n\r\n".encode() for name, _ in parts]
    return b"".join(head + content + b"\r\n" for head, (_, content) in zip(heads, parts, strict=True)) + b"--cut--\r\n"


def post(server, body, content_type="application/json"):
    with closing(HTTPConnection(urlsplit(server.url).netloc, timeout=WAIT)) as connection:
        connection.request("POST", "/v1/videos", body, {"Content-Type": content_type})
        reply = connection.getresponse()
        return reply.status, json.loads(reply.read())


def begin_post(server, length, start=b""):
    """A connection on which a request has begun."""
    address = urlsplit(server.url)
    connection = socket.create_connection((address.hostname, address.port), timeout=WAIT)
    head = f"POST /v1/videos HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {length}\r\n\r\n".encode() + start)
    return connection


def answer_on(connection):
    with connection:
        reply = HTTPResponse(connection)
        reply.begin()
        return reply.status, json.loads(reply.read())["error"]["code"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": None}, "needs a prompt"),
        ({"prompt": "  "}, "not empty"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        ({"prompt": "a" * 20_001}, "the limit is 20,000"),
        ({"seed": -1}, "a seed must be"),
        ({"seed": "7.5"}, "a seed must be"),
        ({"steps": True}, "steps cannot be true"),
        ({"steps": 3, "num_inference_steps": 3}, "has set already"),
        ({"diagnosis": "maybe"}, "diagnosis must be"),
        ({"size": "33x32"}, "multiple of 16"),
        ({"width": 32}, "together"),
        ({"seconds": "nan"}, "seconds must be"),
        ({"fps": 24}, "fps must be 8"),
        ({"n": 2}, "n must be 1"),
        ({"budget": 3}, "too small"),
        ({"checkpoints": [0.5] * 1001}, "too long"),
        ({"input_reference": data_url(b"no picture")}, "is damaged"),
        ({"input_reference": data_url(png()[:-40])}, "cut short"),
        ({"size": "128x128"}, "at most 40,960"),
        ({"steps": 1000}, "at most 4,000 NFE"),
        ({"budget": 10**9}, "at most 4,000 NFE"),
        ({"method": "best-of-n", "population": 20, "steps": 100, "size": "80x80"}, "a job of this size may take"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(shared_server, fields, words):
    status, reply = post(shared_server, json.dumps({"prompt": PROMPT, **fields}))
    assert status == 400
    assert words in reply["error"]["message"]
    assert job_files(shared_server.folder) == []


def test_a_request_names_nothing_to_load(shared_server, tmp_path):
    image = tmp_path / "image.png"
    image.write_bytes(png())
    module = tmp_path / "own.py"
    module.write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    own_url = f"{shared_server.url}/health"
    attempts = [
        *[{"input_reference": value} for value in (str(image), image.as_uri(), own_url, {"image_url": own_url})],
        {"input_reference": {"file_id": str(image)}},
        {"method": f"{module}:search"},
        {"set": [f"path={image}"]},
        *[{name: str(image)} for name in ("model", "image", "lora", "transformer", "reward", "mllm_url", "journal")],
    ]
    for fields in attempts:
        status, reply = post(shared_server, json.dumps({"prompt": PROMPT, **fields}))
        assert status in (400, 404), fields
        assert reply["error"]["param"] in fields
    assert not (tmp_path / "imported").exists()


def test_a_huge_search_is_refused_without_being_planned(shared_server, monkeypatch):
    rollouts = []

    async def counted(executor, rollout):
        rollouts.append(rollout.nfe)

    monkeypatch.setattr(planning.IdleExecutor, "rollout", counted)
    fields = {"prompt": PROMPT, "method": "dlbs", "children": 64, "steps": 1000, "lookahead": 1000}
    for size in ({"population": 32}, {"budget": 4000}):
        rollouts.clear()
        status, reply = post(shared_server, json.dumps(fields | size))
        assert (status, reply["error"]["code"]) == (400, "job_too_costly")
        assert 0 < sum(rollouts) <= 4000


def test_the_limits_lie_exactly_where_they_are_stated(engine):
    def refusal(limits, **fields):
        try:
            Orders(engine, limits).read({"prompt": PROMPT, **fields})
        except Refusal as refused:
            return refused.code

    sampling = {"method": "best-of-n", "population": 10, "steps": 5}
    assert refusal(Limits(nfe=100), **sampling) is None
    assert refusal(Limits(nfe=99), **sampling) == "job_too_costly"
    assert refusal(Limits(nfe=1)) is refusal(Limits(nfe=1), method="gears") is None
    assert refusal(Limits(image_pixels=48 * 32), input_reference=png()) is None
    assert refusal(Limits(image_pixels=48 * 32 - 1), input_reference=png()) == "invalid_value"

    two_videos = Limits(held_video_bytes=2 * 5 * 32 * 32 * 3)
    assert refusal(two_videos, keep_candidates=False) is None
    assert refusal(two_videos, keep_candidates=True) == refusal(two_videos, population=3) == "too_many_videos"


def test_a_search_that_needs_a_missing_diagnoser_is_refused(engine, monkeypatch):
    monkeypatch.setattr(engine.executor, "diagnoser", None)
    orders = Orders(engine, Limits())
    orders.read({"prompt": PROMPT, "diagnosis": False})
    with pytest.raises(Refusal, match="diagnosis=false"):
        orders.read({"prompt": PROMPT, "diagnosis": True})


def test_the_servers_own_method_may_have_no_planned_end(tmp_path, monkeypatch):
    async def until_it_scores(ctx):
        for number in itertools.count():
            draft = await ctx.draft(number)
            if draft.scores.total:
                return draft

    monkeypatch.setitem(METHODS, "until", until_it_scores)
    with small_engine(method="until", population=1) as engine, served(engine, tmp_path) as server:
        assert server.make(keep_candidates=True)["status"] == "completed"
        assert post(server, json.dumps({"prompt": PROMPT, "budget": 4001}))[0] == 400


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 40) | st.floats() | st.text(max_size=5),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.just("image_url"), values),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from([*OWN_FIELDS, *SYNONYMS, *setting_options()]), JSON_VALUES, max_size=3))
def test_any_values_are_refused_or_can_be_stored(gated_engine, fields):
    with suppress(Refusal):
        order = Orders(gated_engine[0], Limits()).read({"prompt": PROMPT, **fields})
        assert json.loads(json.dumps(order.settings, allow_nan=False)) == order.settings


def test_a_form_and_json_and_other_servers_names_mean_the_same(server):
    prompt = 'un círculo "rojo"\r\nX-Injected: 1\n猫'
    ours = {"size": "48x32", "frames": 9, "steps": 3, "guidance": 2, "diagnosis": False, "seed": 4}
    theirs = {"width": 48, "height": 32, "num_frames": 9, "seconds": 4, "num_inference_steps": 3, "guidance_scale": 2}
    parts = [(name, str(value).encode()) for name, value in (theirs | {"diagnosis": False, "seed": 4}).items()]
    upload = ('input_reference; filename="../<b>.png"', png())

    as_json = server.make(prompt, **ours, input_reference={"image_url": data_url(png())})
    _, as_form = post(server, form(("prompt", prompt.encode()), upload, *parts), FORM)
    as_form = server.wait(as_form["id"])
    assert as_form["prompt"] == as_json["prompt"] == prompt
    assert as_form["settings"] == as_json["settings"]

    download = server.get(f"/v1/videos/{as_form['id']}/content")
    assert download.body == server.download(as_json["id"])
    assert download.headers["content-disposition"] == f'attachment; filename="{as_form["id"]}.mp4"'
    part = server.get(f"/v1/videos/{as_form['id']}/content", {"Range": "bytes=4-7"})
    assert (part.status, part.body) == (206, b"ftyp")


@pytest.mark.parametrize(
    ("body", "content_type", "status", "words"),
    [
        (b"{", "application/json", 400, "not valid JSON"),
        (b"[" * 100_000, "application/json", 400, "not valid JSON"),
        (b"[]", "application/json", 400, "JSON object"),
        (b'{"prompt": "a", "prompt": "b"}', "application/json", 400, "twice"),
        (b'{"prompt": "a"}', "application/x-www-form-urlencoded", 415, "curl --json"),
        (form(("prompt", b"a"), ("prompt", b"b")), FORM, 400, "twice"),
        (form(('prompt; filename="a.txt"', b"a")), FORM, 400, "not a file"),
        (form(("prompt", b"a"), ('input_reference; filename="a.png"', b"")), FORM, 400, "is empty"),
        (form(("prompt", b"a"), ('input_reference; filename="a.png"', png()))[:-30], FORM, 400, "ends before"),
        (b"no form", FORM, 400, "multipart"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_body_that_cannot_be_read_is_refused(shared_server, body, content_type, status, words):
    found, reply = post(shared_server, body, content_type)
    assert found == status
    assert words in reply["error"]["message"]


def test_every_other_error_has_the_same_form(shared_server):
    for path, status in {
        "/v1/videos?limit=101": 400,
        "/v1/videos?after=x": 400,
        "/v1/videos/x": 404,
        "/x": 404,
    }.items():
        reply = shared_server.get(path)
        assert (reply.status, list(reply.json()["error"])) == (status, ["message", "type", "param", "code"])


def test_a_huge_upload_is_refused_before_it_has_arrived(engine, tmp_path):
    with served(engine, tmp_path, limits=Limits(upload_bytes=1000)) as server:
        assert answer_on(begin_post(server, length=1001)) == (413, "request_too_large")
        status, _ = post(server, iter([b" " * 600] * 3))  # Chunks state no length.
        assert status == 413
        assert post(server, json.dumps({"prompt": PROMPT}).ljust(1000))[0] == 200


def test_headers_that_never_end_are_cut_off(shared_server):
    address = urlsplit(shared_server.url)
    with socket.create_connection((address.hostname, address.port), timeout=WAIT) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX-Long: " + b"a" * 70_000)
        with suppress(ConnectionResetError):
            assert connection.recv(12) == b"HTTP/1.1 400"


def test_slow_uploads_hold_up_nobody_and_are_bounded(engine, tmp_path):
    with served(engine, tmp_path / "impatient", limits=Limits(upload_seconds=0.1)) as server:
        assert answer_on(begin_post(server, length=10, start=b"{")) == (408, "request_timeout")

    with served(engine, tmp_path / "patient", limits=Limits(upload_bytes=1000, uploads_at_once=2)) as server:
        slow = [begin_post(server, length=1000, start=b" " * 900) for _ in range(2)]
        eventually(lambda: post(server, b" " * 300)[0] == 429)
        assert server.make(method="base")["status"] == "completed"
        for connection in slow:
            connection.close()
        eventually(lambda: post(server, b" " * 1000)[0] == 400)
        assert len(server.all_jobs()) == 1


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Host": "example.invalid"}, 403),
        ({"Host": "localhost.example.invalid", "Origin": "http://localhost.example.invalid"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://example.invalid"}, 403),
        ({"Host": "localhost:9", "Origin": "http://localhost:10"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_without_a_key_only_this_machines_names_and_the_own_page_are_answered(shared_server, headers, status):
    assert shared_server.get("/v1/videos", headers).status == status
    if status == 403:
        assert shared_server.send("POST", "/v1/videos", {"prompt": PROMPT}, headers).status == 403
        assert job_files(shared_server.folder) == []


def test_with_a_key_every_route_to_a_job_needs_it(engine, tmp_path):
    with served(engine, tmp_path, key="secret") as server:
        job_id = server.make(method="base")["id"]
        routes = [("GET", "/page/setup"), ("GET", f"/page/jobs/{job_id}")]
        for path, operations in server.get("/openapi.json").json()["paths"].items():
            secured = [method.upper() for method, operation in operations.items() if "security" in operation]
            routes += [(method, path.format(video_id=job_id, model="mini")) for method in secured]
        assert len(routes) == 9

        for authorization in ("", "Bearer", "Bearer sécret", "Basic secret"):
            for method, path in routes:
                assert server.send(method, path, headers={"Authorization": authorization}).status == 401
        for path in ("/", "/docs", "/health", "/metrics"):
            assert server.get(path, {"Authorization": ""}).status == 200
        assert server.get(f"/v1/videos/{job_id}", {"Host": "example.invalid"}).status == 200
