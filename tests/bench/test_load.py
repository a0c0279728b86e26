import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import pytest

from bench.load import DisqualifiedError, run_wrk, window_of

needs_wrk = pytest.mark.skipif(not shutil.which("wrk"), reason="wrk is not installed")


@pytest.mark.parametrize("start", [2.0, 2.9, 3.99])
def test_the_rate_of_a_slow_batching_server_does_not_depend_on_the_edges(start):
    # Batches of 4 every second: counting whole answers in 2.5 s would give 3.2 or 4.8.
    answers = [[caller // 4 + 2.0 * n for n in range(6)] for caller in range(8)]
    window = window_of(answers, start, start + 2.5)
    assert window.rate == pytest.approx(4)
    assert window.p50_ms == pytest.approx(2000)


def test_slow_requests_before_the_window_do_not_count():
    window = window_of([[0, 5, 5.1, 5.2, 5.3]], 5, 5.2)
    assert (window.rate, window.p99_ms) == pytest.approx((10, 100))


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.seen.append((self.headers["X-Kind"], body))
            time.sleep(0.02)
            status = server.fault if next(numbers) == 12 else 200
            if status is None:
                self.close_connection = True
                return
            self.send_response(status)
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"{}")

        def log_message(self, *args):
            pass

    numbers = count()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.fault = [], 200
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


def load(server):
    url = f"http://127.0.0.1:{server.server_port}/"
    return run_wrk(url, ({"X-Kind": "photo"}, b"\0\xff"), 8, warm_up=0, seconds=0.2)


@needs_wrk
def test_every_request_sent_is_answered_and_counted(server):
    window, sent = load(server)
    assert server.seen == [("photo", b"\0\xff")] * sent
    assert window.p50_ms >= 20


@needs_wrk
@pytest.mark.parametrize(
    ("fault", "reason"), [(429, "HTTP 429"), (302, "HTTP 302"), (None, "Socket errors")]
)
def test_one_failed_request_disqualifies(server, fault, reason):
    server.fault = fault
    with pytest.raises(DisqualifiedError, match=reason):
        load(server)
