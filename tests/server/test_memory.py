"""Under --memory-limit, what can't fit is refused before it is allocated, on every route."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import grpc
import pytest

from pixrelay.settings import MIB
from tests.support import heavy
from tests.support.calls import INFER, PROTOCOLS, channel_to, grpc_refusal, metric, send
from tests.support.services import HOPS, peak_mib, reset_peak, running, transformer_for, wait_until
from tests.support.theatre import pictures
from tests.torchserve.archives import FUNCTION, by_hand

LIMIT = 512
FLAGS = ("--memory-limit", LIMIT * MIB, "--workers", 1)
ROW = [1, 2, 3]
DENSE_JSON = b"[%b1]" % (b"1," * 12 * MIB)  # 500 MiB to parse


@pytest.fixture(scope="module")
def predictor(colours):
    with running("predictor", "--model", f"colours={colours}", *heavy.MODELS[:4]) as service:
        yield service


@pytest.fixture(scope="module")
def fronts(predictor):
    with ExitStack() as stack:
        yield {hop: stack.enter_context(transformer_for(predictor, hop, *FLAGS)) for hop in HOPS}


@pytest.fixture
def small(request, fronts):
    """Whatever a test sends it, it stays under its limit and serves the next caller."""
    yield (front := fronts[getattr(request, "param", "grpc-v2")])
    assert_serves(front)
    assert peak_mib(front) < LIMIT
    assert "Traceback" not in front.log


def assert_serves(front):
    for protocol in ("v2", "grpc"):
        assert send(front, protocol, "colours", pictures([ROW])).rows == [ROW]


def assert_never_fits(reply):
    assert (reply.status, "--memory-limit" in reply.error) == (413, True), reply.error


@pytest.mark.parametrize(
    "make",
    [
        lambda: heavy.flat_webp(12_000),
        lambda: heavy.flat_png(6000),
        lambda: heavy.flat_png(6000, b"\x80\0"),
    ],
    ids=["WebP", "RGBA", "16 bits"],
)
def test_an_image_that_could_never_be_decoded(small, make):
    image = make()
    for protocol in PROTOCOLS:
        assert_never_fits(send(small, protocol, "colours", [image]))


def test_images_that_fit_one_at_a_time_take_turns(small):
    """Each takes 140 MiB."""
    image = heavy.flat_webp(3000)
    with ThreadPoolExecutor(6) as pool:
        replies = pool.map(lambda _: send(small, "v2", "colours", [image]), range(6))
        assert [reply.rows for reply in replies] == [[[255, 0, 0]]] * 6


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_outputs_that_could_never_fit_are_not_asked_for(small, predictor, protocol):
    before = metric(predictor, "requests_total")
    assert_never_fits(send(small, protocol, "maps", [heavy.DOT] * 256))
    assert metric(predictor, "requests_total") == before
    assert send(small, protocol, "maps", [heavy.DOT]).status == 200


def test_a_binary_tensor_is_not_charged_as_json(small):
    """Each of its bytes is an opening brace, as in a uint8 image of grey 123."""
    rows = 2048
    tensor = {"name": "input-0", "datatype": "FP32", "shape": [rows, 3, 8, 8]}
    data = b"{{{{" * (rows * 3 * 8 * 8)
    head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": len(data)}}]})
    headers = {"inference-header-content-length": str(len(head))}
    reply = small.http.post(
        "/v2/models/colours/infer", content=head.encode() + data, headers=headers
    )
    assert reply.status_code == 200, reply.text


def hooked(predictor, folder, *methods):
    lines = [f" def {name}(self, value, *_): return {result}" for name, result in methods]
    (hook := folder / "hook.py").write_text("\n".join(["class Preprocess:", *lines]))
    return transformer_for(predictor, "grpc-v2", *FLAGS, "--preprocess", hook)


@pytest.mark.parametrize("before", [[], [("preprocess", "value")]], ids=["alone", "preprocess"])
def test_outputs_are_freed_as_a_hook_makes_answers_of_them(predictor, tmp_path, before):
    with hooked(predictor, tmp_path, *before, ("postprocess", "value.size")) as front:
        assert send(front, "v1", "maps", [heavy.DOT] * 64).rows == [21 * 224 * 224] * 64
        assert peak_mib(front) < LIMIT / 2


def test_binary_outputs_behind_a_hook_are_not_charged_as_text(predictor, tmp_path):
    with hooked(predictor, tmp_path, ("preprocess", "value")) as front:
        assert send(front, "grpc", "maps", [heavy.DOT] * 6).status == 200


def test_a_refusal_tells_of_memory_that_a_hook_has_kept(predictor, tmp_path):
    keeping = f"(vars(self) or vars(self).update(kept=b'x' * {200 * MIB}), value)[1]"
    with hooked(predictor, tmp_path, ("preprocess", keeping)) as front:
        wait_until(lambda: "requests may hold" in front.log, "the start to end")
        assert send(front, "v1", "colours", pictures([ROW])).status == 200

        def refusal():
            return send(front, "grpc", "maps", [heavy.DOT] * 6).error

        assert "other use takes" in wait_until(refusal, "a refusal", 20)


def test_a_batch_of_images_as_nested_json_is_read_under_the_charts_limit(predictor):
    """The model takes another shape, which only a request that was read can be told."""
    body = json.dumps({"instances": [[[[1, 2, 3]] * 224] * 224] * 48})
    flags = "--memory-limit", 2048 * MIB, "--workers", 1
    with transformer_for(predictor, "grpc-v2", *flags) as front:
        reply = front.http.post("/v1/models/colours:predict", content=body)
        assert "got FP32 [48, 224, 224, 3]" in reply.text
        assert peak_mib(front) < 1024


def test_json_in_an_uploaded_file(small):
    reply = small.http.post("/serve/colours", files={"file": DENSE_JSON})
    assert (reply.status_code, "--memory-limit" in reply.text) == (413, True)


def test_json_in_a_payload_for_a_hook(predictor, tmp_path):
    with hooked(predictor, tmp_path, ("preprocess", "value")) as front:
        for protocol in ("v1", "grpc"):
            assert_never_fits(send(front, protocol, "colours", [DENSE_JSON]))
        assert peak_mib(front) < LIMIT


def test_json_in_a_payload_for_a_handler(tmp_path):
    files = {"h.py": FUNCTION, "helper.py": "NAME = 'a'"}
    archive = by_hand(tmp_path / "a.mar", files, modelName="a", handler="h:answer")
    with running("predictor", "--model", archive, "--memory-limit", 2 * LIMIT * MIB) as service:
        assert_never_fits(send(service, "grpc", "a", [DENSE_JSON]))


@pytest.mark.parametrize("small", HOPS, indirect=True)
def test_a_reply_whose_size_nothing_foretold(small, request):
    as_text = request.node.callspec.id == "v1"
    assert_never_fits(send(small, "grpc", "vast", [heavy.asking_for(200 if as_text else 600)]))
    assert send(small, "grpc", "vast", [heavy.asking_for(1)]).status == 200


@pytest.mark.parametrize("method", ["ServerLive", "ModelReady", "ModelMetadata"])
def test_large_messages_to_the_other_grpc_methods(small, method):
    path, message = INFER.replace("ModelInfer", method), bytes(30 * MIB)
    reset_peak(small)
    with channel_to(small) as channel:
        calls = [channel.unary_unary(path).future(message) for _ in range(32)]
        statuses = {grpc_refusal(call).status if call.exception() else 200 for call in calls}
    # A probe's message has no field, so it is never read.
    assert statuses == {200} if method == "ServerLive" else {429} != statuses <= {413, 429}
    # Many threads read them in turn, and must reuse what the others have freed.
    assert peak_mib(small) < LIMIT * 7 / 8


def test_a_caller_that_leaves_takes_its_body_out_of_the_queue(small):
    slow, late = heavy.flat_png(3500), heavy.flat_png(3500).ljust(10 * MIB, b"\0")
    with ThreadPoolExecutor(3) as pool:
        ahead = pool.submit(send, small, "v2", "colours", [slow] * 8)
        hurried = partial(send, small, "grpc", "colours", deadline=0.2)
        statuses = {reply.status for reply in pool.map(hurried, [[late]] * 40)}
    assert {429} != statuses <= {200, 429, 504}
    assert ahead.result().status in (200, 429)
    wait_until(lambda: metric(small, "requests_in_progress") == 0, "every request to end")


def test_uploads_that_trickle_leave_room_for_ordinary_callers(small):
    with ExitStack() as stack:
        for mib in (50, 20, 10, 5, 2, 2, 1, 1, 1):
            stack.enter_context(heavy.stalled_upload(small, "/serve/colours", mib))
        assert_serves(small)


def test_pipelined_requests_wait_in_the_senders_socket(small):
    with heavy.pipelined(small, 5) as connection:
        assert_serves(small)
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_an_unread_grpc_reply_is_dropped_at_the_deadline(predictor):
    """The same deadline bounds the making of each reply, which takes seconds on a busy machine."""
    flags = "--memory-limit", 1024 * MIB, "--workers", 1, "--request-timeout", 10
    with transformer_for(predictor, "grpc-v2", *flags) as front:

        def status():
            return send(front, "grpc", "maps", [heavy.DOT] * 24).status

        with heavy.unread_reply(front, "maps", [heavy.DOT] * 24) as unread:
            wait_until(lambda: metric(front, "requests_total", status=200), "the reply")
            assert status() == 429
            assert_serves(front)
            wait_until(lambda: status() == 200, "the reader to be dropped", 30)
            with pytest.raises(grpc.RpcError):
                next(unread)


def test_what_requests_held_at_the_start_is_not_lost_to_later_ones(predictor):
    image = heavy.flat_webp(3550)  # it takes 192 MiB
    with ExitStack() as stack:
        predictor.process.send_signal(signal.SIGSTOP)
        stack.callback(predictor.process.send_signal, signal.SIGCONT)
        front = stack.enter_context(
            transformer_for(predictor, "v2", *FLAGS, wait_for="/v2/health/live")
        )
        with heavy.stalled_upload(front, "/serve/colours", 40):
            predictor.process.send_signal(signal.SIGCONT)
            wait_until(lambda: "requests may hold" in front.log, "the start to end")
        wait_until(lambda: send(front, "v2", "colours", [image]).status == 200, "the room", 10)


def test_a_predictor_has_the_same_account(colours):
    with running("predictor", "--model", colours, "--memory-limit", 2 * LIMIT * MIB) as service:
        assert_never_fits(send(service, "v1", "colours", [heavy.flat_webp(12_000)]))
        assert_serves(service)


def test_a_limit_that_leaves_too_little_is_logged(predictor):
    with transformer_for(predictor, "v2", "--memory-limit", 100 * MIB, "--workers", 1) as front:
        wait_until(lambda: "raise --memory-limit" in front.log, "the warning")
        assert_serves(front)
