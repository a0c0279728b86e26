"""One contestant serving one model. It stays paused except while it is measured."""

import http.client
import json
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np

from bench import load
from bench.apis import Answer, Api, Payload
from bench.contestants import PORTS_EACH, Contestant
from bench.duel import Turn
from bench.load import DisqualifiedError
from bench.processes import ProcessTree, end, signal_groups, wait_until_idle
from bench.recording import check_nothing_dropped
from bench.workloads import OUTPUT, Model, Workload

START_LIMIT = 300
_LEAST_COSINE = 0.9  # for a vector from any build; another photo's or text's is far below


def check_answer(found: Answer, expected: Answer) -> None:
    if isinstance(found, list):
        cosine = np.dot(found, expected) / np.linalg.norm(found) / np.linalg.norm(expected)
        if not cosine >= _LEAST_COSINE:
            raise DisqualifiedError(f"its vector has a cosine of {cosine:.3f} with the right one")
    elif found != expected:
        raise DisqualifiedError(f"answered class {found}, not {expected}")


class Server:
    def __init__(self, contestant: Contestant, model: Model, port: int, scratch: Path) -> None:
        self.api, self._port = contestant.api, port
        self._name, self._record_share = contestant.name, contestant.record_share
        log = OUTPUT / "logs" / f"{model.name}-{contestant.name}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=scratch))
        self._launched = time.monotonic()
        self.processes = ProcessTree(contestant.launch(model, port), folder, log)

    def wait_for_start(self, workload: Workload) -> float:
        """Seconds from launch to the first right answer."""
        self._check(workload, START_LIMIT)
        seconds = time.monotonic() - self._launched
        wait_until_idle(self.processes.cpu_seconds)
        self.pause()
        return seconds

    def measure(self, workload: Workload, warm_up: float, seconds: float) -> dict[str, float]:
        url, payload = self._request(workload)
        self.resume()
        try:
            self._check(workload, load.PATIENCE)
            cpu_before = self.processes.cpu_seconds()
            window, count = load.run_wrk(url, payload, workload.connections, warm_up, seconds)
            cpu_ms = 1000 * (self.processes.cpu_seconds() - cpu_before) / count
            return {**asdict(window), "cpu_ms": cpu_ms, "rss_mib": self.processes.rss_mib()}
        finally:
            self.pause()

    @contextmanager
    def in_turns(self, workload: Workload, seconds: float) -> Iterator[Turn]:
        """It runs until its first turn has ended, and must be resumed after its last."""
        (url, payload), groups = self._request(workload), self.processes.groups()
        predictors_cpu = self.processes.first_commands_cpu_seconds
        clock = predictors_cpu if workload.by_predictors_cpu else time.monotonic

        def turn(length: float) -> tuple[int, float]:
            nonlocal counted
            started = clock()
            signal_groups(groups, signal.SIGCONT)
            time.sleep(length)
            signal_groups(groups, signal.SIGSTOP)
            taken = clock() - started
            try:
                before, counted = counted, sum(map(len, answers()))
            except DisqualifiedError as error:
                raise DisqualifiedError(f"{self._name}: {error}") from None
            return counted - before, taken

        signal_groups(groups, signal.SIGCONT)
        try:
            self._check(workload, load.PATIENCE)
            with load.callers(url, payload, workload.connections, seconds) as calling:
                answers, finish = calling
                counted = 0
                load.watch(answers, warm_up=0, seconds=0.1)  # connections spread over its workers
                yield turn
                finish()
            if self._record_share:
                check_nothing_dropped(self._metrics, self._record_share)
        finally:
            signal_groups(groups, signal.SIGSTOP)

    def resume(self) -> None:
        self.processes.send(signal.SIGCONT)

    def pause(self) -> None:
        self.processes.send(signal.SIGSTOP)

    def ask(self, api: Api, payload: Payload, limit: float = load.PATIENCE) -> tuple[int, bytes]:
        """On a connection of its own."""
        headers, body = payload
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, limit)) as link:
            link.request("POST", api.path, body, headers)
            response = link.getresponse()
            return response.status, response.read()

    def _metrics(self) -> str:
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, load.PATIENCE)) as link:
            link.request("GET", "/metrics")
            return link.getresponse().read().decode()

    def _request(self, workload: Workload) -> tuple[str, Payload]:
        api = workload.api or self.api
        return f"http://127.0.0.1:{self._port}{api.path}", api.encode(workload.file.read_bytes())

    def _check(self, workload: Workload, limit: float) -> None:
        """Ask until there is an answer, which must be the right one."""
        api, (_, payload) = workload.api or self.api, self._request(workload)
        expected = json.loads(workload.answer_file.read_text())
        deadline = time.monotonic() + limit
        while not self.processes.has_exited():
            try:
                status, reply = self.ask(api, payload, limit)
                if status == http.client.OK:
                    return check_answer(api.answer(json.loads(reply)), expected)
                problem = f"HTTP {status}"
            except (OSError, http.client.HTTPException) as error:
                problem = type(error).__name__
            except (ValueError, LookupError, TypeError):
                raise DisqualifiedError("its reply holds no answer") from None
            if time.monotonic() > deadline:
                raise DisqualifiedError(f"no answer in {limit} s ({problem})")
            time.sleep(0.03)
        raise DisqualifiedError("it exited")


@contextmanager
def started(contestants: Sequence[Contestant], workload: Workload) -> Iterator[dict[str, Server]]:
    """By name, each paused. A later one ends an earlier one of its name."""
    servers: dict[str, Server] = {}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for index, contestant in enumerate(contestants):
                if earlier := servers.get(contestant.name):
                    end([earlier.processes])
                server = Server(
                    contestant, workload.model, 10000 + index * PORTS_EACH, Path(scratch)
                )
                servers[contestant.name] = server
                server.wait_for_start(workload)
            yield servers
        finally:
            end([server.processes for server in servers.values()])
