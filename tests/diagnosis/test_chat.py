"""Talking to a chat server: its dialects, its replies and its faults."""

import asyncio
import gzip
import io
import json
import pickle
import subprocess
import sys
import threading
import time
from dataclasses import replace
from email.utils import formatdate

import numpy as np
import pytest
from PIL import Image

from gears_engine.core.errors import EndpointError
from gears_engine.core.types import MODERATED, Diagnosis
from gears_engine.diagnosis import rewriter
from gears_engine.diagnosis.dialects import retry_after
from tests.support.chat_client import CASE, FRAMES, GOOD, KEY, make, run, session
from tests.support.chat_server import HANG, HANG_UP, ChatServer, Response, completion, error


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def test_the_model_sees_the_whole_case():
    with ChatServer([GOOD]) as server:
        assert run(server, [CASE, replace(CASE, focus="vq")]) == [Diagnosis(GOOD, "", 300, 20)] * 2
    motion, visual = server.requests
    for fact in ("a koala {playing} piano", "考拉, close-up", "quality 0.25", "quality -1.50", "alignment 0.75"):
        assert fact in motion.text and fact in visual.text
    assert "Focus: motion" in motion.text and "Focus: visual" in visual.text
    images = np.stack([Image.open(io.BytesIO(jpeg), formats=["JPEG"]) for jpeg in motion.images])
    np.testing.assert_allclose(images.astype(int), FRAMES, atol=2)
    assert (motion.body["model"], motion.body["seed"]) == ("mock-vlm", CASE.seed)
    assert motion.headers["authorization"] == f"Bearer {KEY}"


def test_an_expansion_is_a_question_without_images_whose_reply_is_checked():
    with ChatServer(["Error: busy", GOOD]) as server:
        expansion = session(make(server), lambda diagnoser: diagnoser.expand("a koala {playing} piano", 5))
    assert expansion == Diagnosis(GOOD, "", 200, 40)
    asked = [(request.prompt, request.images, request.body["seed"]) for request in server.requests]
    assert asked == [("a koala {playing} piano", [], 5), ("a koala {playing} piano", [], 6)]


def test_jpeg_encoding_stays_off_the_event_loop(monkeypatch):
    threads, encode = set(), rewriter.to_jpeg
    monkeypatch.setattr(rewriter, "to_jpeg", lambda frame: threads.add(threading.current_thread()) or encode(frame))
    with ChatServer() as server:
        run(server)
    assert threads and threading.current_thread() not in threads


def dashscope(request):
    if request.body.get("enable_thinking") is not False:
        return error(400, "parameter.enable_thinking must be set to false for non-streaming calls")
    if not 0 <= request.body["seed"] < 2**31 or min(Image.open(io.BytesIO(request.images[0])).size) < 10:
        return error(400, "out of range", "invalid_parameter_error")
    return completion(GOOD, refusal=None, reasoning_content="")


def thinks_unless_the_template_says_no(request, **thought):
    if request.body.get("chat_template_kwargs") == {"enable_thinking": False}:
        return completion(GOOD)
    return completion(None, "length", **thought)


def vllm(request):
    if request.body.get("reasoning_effort", "low") not in ("low", "medium", "high"):
        message = "[{'type': 'literal_error', 'loc': ('body', 'reasoning_effort'), 'input': 'none'}]"
        return Response({"object": "error", "message": message, "code": 400}, 400)
    return thinks_unless_the_template_says_no(request, reasoning="The koala")


def sglang(request):
    return thinks_unless_the_template_says_no(request, reasoning_content="The koala")


def ollama(request):
    if request.body.get("reasoning_effort") == "none" and "max_tokens" in request.body:
        return completion(GOOD)
    return completion("", "length", reasoning="The koala")


def llama_cpp(request):
    if request.body.get("chat_template_kwargs") == {"enable_thinking": False}:
        return completion(f"<think>\n\n</think>\n\n{GOOD}")
    return completion("The koala", "length")


def strict(request):
    if "max_tokens" in request.body:
        return error(400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.")
    if extra := request.body.keys() - {"model", "messages", "max_completion_tokens"}:
        return Response({"detail": f"Unexpected fields: {extra}"}, 422)
    return completion(GOOD if request.body["max_completion_tokens"] else "")


def openrouter_with_a_model_that_must_think(request):
    if "reasoning_effort" in request.body:
        return error(400, "Reasoning is mandatory for this endpoint and cannot be disabled.")
    return completion(GOOD)


def vague(request):
    if "enable_thinking" in request.body:
        return error(400, "Request contains an invalid argument.")
    return completion(GOOD)


@pytest.mark.parametrize(
    "mock", [dashscope, vllm, sglang, ollama, llama_cpp, strict, openrouter_with_a_model_that_must_think, vague]
)
def test_each_server_answers_at_the_first_request(mock):
    def check(request):
        response = mock(request)
        return "Red" if response.status == 200 else response

    with ChatServer(mock, checks=check) as server:
        assert [diagnosis.prompt for diagnosis in run(server, [CASE] * 2)] == [GOOD] * 2
    assert len(server.requests) == 2


def test_after_the_check_only_an_error_about_thinking_drops_the_switches():
    with ChatServer([error(400, "bad image"), error(400, "Reasoning is mandatory"), GOOD]) as server:
        assert [diagnosis.prompt for diagnosis in run(server, [CASE] * 2)] == [None, GOOD]
    assert ["reasoning_effort" in request.body for request in server.requests] == [True, True, False]


def test_an_error_that_says_the_tokens_ran_out_is_a_reply_that_was_cut_off():
    ran_out = error(400, "Could not finish the message because max_tokens or model output limit was reached.")
    with ChatServer([ran_out] * 4 + [GOOD], checks=[ran_out]) as server:
        first, second = run(server, [CASE] * 2)
    assert (first.reason, second.prompt) == ("the reply was cut off", GOOD)
    assert [request.body["max_tokens"] for request in server.requests] == [512, 1024, 2048, 512, 1024]


def with_input_tokens(count):
    return Response(completion(GOOD).body | {"usage": {"prompt_tokens": count}})


def test_a_field_is_kept_when_dropping_it_does_not_help():
    with ChatServer([error(400, "too long, given max_tokens and seed")] * 3 + [GOOD]) as server:
        first, second = run(server, [CASE] * 2)
    assert first.prompt is None and "too long" in first.reason and second.prompt == GOOD
    assert server.requests[3].body == server.requests[0].body


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (completion(None, reasoning_content=GOOD), "empty"),
        (Response({"choices": []}), "empty"),
        (Response({"choices": None, "usage": None}), "empty"),
        (completion(GOOD, "length"), "cut off"),
        (completion(GOOD, "abort"), "cut off"),
        (completion(None, refusal="No."), "refusal"),
        (completion("I'm sorry, I can't help with that."), "refusal"),
        (completion("Error: rate limit exceeded"), "an error message"),
        (completion("<html><h1>502 Bad Gateway</h1></html>"), "a web page"),
        (completion("A koala \ud83d plays the piano"), "Unicode"),
        *((with_input_tokens(count), "malformed") for count in (float("inf"), float("nan"), -1, 1e300, "many", [1])),
        (Response(b" " * 2**16, endless=True), "too long"),
        (Response(gzip.compress(b" " * 10**7), headers={"Content-Encoding": "gzip"}), "too long"),
    ],
)
def test_an_unusable_reply_is_retried_then_falls_back(reply, reason):
    with ChatServer([reply] * 4 + [GOOD]) as server:
        first, second = run(server, [CASE] * 2)
    assert first.prompt is None and reason in first.reason
    assert (second.prompt, second.reason) == (GOOD, "")
    assert [request.body["seed"] for request in server.requests] == [2**31 - 1, 0, 1, 2**31 - 1, 0]


def test_a_compressed_reply_is_read():
    body = gzip.compress(json.dumps(completion(GOOD).body).encode())
    with ChatServer([Response(body, headers={"Content-Encoding": "gzip"})]) as server:
        assert run(server)[0].prompt == GOOD


@pytest.mark.parametrize("status", [200, 400])
def test_an_endless_reply_is_not_read_for_long(status):
    with ChatServer([Response(b"no " * 2**16, status, endless=True)]) as server:
        assert run(server, attempts=1, timeout=3)[0].prompt is None
    assert 0 < server.bytes_sent < 50e6  # The limit, and what the sockets buffer.


def test_the_first_timeout_of_each_silence_is_told_at_once(caplog):
    warnings_before = []

    def script(request):
        warnings_before.append(len(caplog.messages))
        return HANG if len(warnings_before) in (1, 2, 4) else GOOD

    with ChatServer(script) as server:
        run(server, [CASE] * 2, timeout=0.5, patience=30)
    assert warnings_before == [0, 1, 1, 1, 2]
    assert "no reply in 0.5 s" in caplog.messages[0] and "--mllm-timeout" in caplog.messages[0]


def test_a_model_that_must_think_gets_more_room_and_every_token_counts():
    parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": GOOD}]
    with ChatServer(lambda r: completion(parts) if r.body["max_tokens"] > 1500 else completion("", "length")) as server:
        assert run(server) == [Diagnosis(GOOD, "", 900, 60)]


@pytest.mark.parametrize(
    "reply",
    [
        error(400, "Input data may contain inappropriate content.", "data_inspection_failed"),
        error(400, "<400> InternalError.Algo.DataInspectionFailed"),
        completion("A koala", "content_filter"),
    ],
)
def test_moderation_falls_back_without_a_retry_and_a_high_rate_is_flagged_once(reply, caplog):
    with ChatServer([reply]) as server:
        diagnoses = run(server, [CASE] * 10)
    assert all(diagnosis.prompt is None and diagnosis.reason == MODERATED for diagnosis in diagnoses)
    assert len(server.requests) == 10
    assert ["8 of 8" in message for message in caplog.messages] == [True]


def test_passing_faults_are_retried_with_growing_waits():
    faults = [error(429, code="insufficient_quota"), error(500), error(503), HANG_UP, Response(b"<html>"), HANG]
    with ChatServer([*faults, GOOD]) as server:
        assert run(server, backoff=0.01, timeout=0.5, patience=30)[0].prompt == GOOD
    gaps = np.diff([request.time for request in server.requests])
    assert len(gaps) == 6 and all(gaps >= 0.0075 * 2.0 ** np.arange(6))


def test_retry_after_is_honoured():
    with ChatServer([error(429, headers={"Retry-After": "0.3"}), GOOD]) as server:
        run(server, patience=30)
    assert server.requests[1].time - server.requests[0].time >= 0.3
    assert retry_after({"retry-after-ms": "250", "retry-after": "1"}) == 0.25
    assert 58 < retry_after({"retry-after": formatdate(time.time() + 60, usegmt=True)}) <= 60
    assert [retry_after({"retry-after": text}) for text in ("soon", "-1", "nan", "")] == [0] * 4


def test_requests_overlap_up_to_the_cap_and_replies_find_their_case():
    def all_at_once(diagnoser):
        return asyncio.gather(*(diagnoser.diagnose(replace(CASE, seed=seed)) for seed in range(7)))

    with ChatServer(lambda r: f"koala {r.body['seed']}", delay=lambda r: 0.3 - 0.04 * r.body["seed"]) as server:
        diagnoses = session(make(server, concurrency=3), all_at_once)
    assert [diagnosis.prompt for diagnosis in diagnoses] == [f"koala {seed}" for seed in range(7)]
    assert server.peak == 3


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (error(401), "OPENAI_API_KEY"),
        (error(403), "OPENAI_API_KEY"),
        (error(400, "Access denied", "Arrearage"), "unpaid"),
        (error(404, "no such model"), "model or path.*no such model"),
        (error(429, headers={"Retry-After": "3600"}), "3600 s"),
    ],
)
def test_a_lasting_fault_ends_the_run_at_once(reply, cause):
    with ChatServer([GOOD, reply]) as server, pytest.raises(EndpointError, match=cause):
        run(server, [CASE] * 2)
    assert len(server.requests) == 2


def test_a_server_that_dies_ends_the_run():
    async def after_death(diagnoser):
        server.stop()
        await diagnoser.diagnose(CASE)

    with ChatServer() as server, pytest.raises(EndpointError, match="cannot connect"):
        session(make(server), after_death)


def test_one_candidate_that_breaks_the_server_falls_back_but_many_end_the_run():
    with ChatServer(lambda r: GOOD if r.body["seed"] else error(500, "bad image")) as server:
        broken = replace(CASE, seed=0)
        diagnoses = run(server, ([broken] * 7 + [CASE]) * 2, patience=0.005)
        assert [diagnosis.prompt for diagnosis in diagnoses] == ([None] * 7 + [GOOD]) * 2
        assert "HTTP 500" in diagnoses[0].reason
        with pytest.raises(EndpointError, match=r"8 times in a row.*bad image"):
            run(server, [broken] * 8, patience=0.005)


@pytest.mark.parametrize(
    ("check", "cause", "tries"),
    [
        (error(401), "OPENAI_API_KEY", 1),
        (error(404, "The model does not exist"), "model mock-vlm.*does not exist", 1),
        (error(500, "image input is not supported - hint: provide the mmproj"), "vision-language", 1),
        (error(400, "mock-vlm is not a multimodal model"), "vision-language", 1),
        (error(400, "At most 1 image(s) may be provided"), "four images.*At most 1", 2),
        (Response(b"", 307, {"Location": "/v1/chat/completions"}), "HTTP 307", 1),
        (completion("Blue", images=0), "ignores images", 2),
        (Response(b"<html>Welcome</html>"), "not an OpenAI-style reply", 3),
        (error(502), "HTTP 502", 3),
        (Response(b"[" * 10**5), "not an OpenAI-style reply", 3),
        (Response(b" " * 2**16, endless=True), "more than 4,000,000 bytes", 1),
        (HANG, "no reply in 0.5 s", 1),
    ],
)
def test_start_names_what_is_wrong(check, cause, tries):
    with ChatServer(checks=[check]) as server, pytest.raises(EndpointError, match=cause):
        run(server, [], timeout=0.5, patience=30)
    assert len(server.check_requests) == tries


@pytest.mark.parametrize(
    "checks", [["Blue"], [completion("Red.", images=0)], [error(503, "Loading model")] * 5 + ["Red"]]
)
def test_start_accepts_a_weak_model_wrong_token_counts_and_a_loading_server(checks):
    with ChatServer([GOOD], checks=checks) as server:
        assert run(server, patience=30)[0].prompt == GOOD


@pytest.mark.parametrize("model", [None, "mock-vlm"])
def test_start_fails_on_a_dead_endpoint(model):
    with ChatServer() as server, pytest.raises(EndpointError, match=f"{server.url}.*cannot connect"):
        server.stop()
        run(server, [], model=model, patience=300)


def test_several_models_need_a_name():
    with ChatServer(models=["b", "a"]) as server:
        with pytest.raises(EndpointError, match=r"\(a, b\).*--mllm-model"):
            run(server)
        run(server, model="b", url=f"{server.url}/chat/completions/")
    assert server.requests[0].body["model"] == "b"


def test_the_served_model_is_known_without_starting():
    with ChatServer() as server:
        diagnoser = make(server)
        before = pickle.dumps(diagnoser)
        assert asyncio.run(diagnoser.served_model()) == "mock-vlm"
        server.models = ["a", "b"]
        assert asyncio.run(diagnoser.served_model()) is None
    assert asyncio.run(diagnoser.served_model()) is None
    assert pickle.dumps(diagnoser) == before


def test_one_diagnoser_serves_one_event_loop_after_another():
    def twice(diagnoser):
        return asyncio.gather(diagnoser.diagnose(CASE), diagnoser.diagnose(CASE))

    with ChatServer([GOOD], delay=0.05) as server:
        diagnoser = make(server, concurrency=1, patience=1e-9)  # A retry would hide a stale connection.
        assert [diagnosis.prompt for _ in range(2) for diagnosis in session(diagnoser, twice)] == [GOOD] * 4
    first, second, third, fourth = (request.port for request in server.requests)
    assert first == second != third == fourth


def test_imports_are_light_and_the_process_exits_cleanly():
    script = """
import asyncio, sys
from gears_engine.diagnosis import ChatDiagnoser, LocalDiagnoser
diagnoser, _ = ChatDiagnoser(sys.argv[1]), LocalDiagnoser()
print({"torch", "openai", "av"} & sys.modules.keys())
async def main():
    await diagnoser.start()
    await diagnoser.close()
asyncio.run(main())
"""
    with ChatServer() as server:
        command = [sys.executable, "-W", "always::ResourceWarning", "-c", script, server.url]
        done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "set()\n", "")
