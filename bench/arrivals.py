"""MLPerf LoadGen's Server scenario: requests arrive at random, and wait for no earlier answer.

The result is unofficial: the trials are far shorter than MLPerf's rules ask, and nobody audits it.
"""

import json
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import mlperf_loadgen as loadgen

from bench.apis import Answer, Payload
from bench.contestants import Contestant
from bench.server import Server, started
from bench.workloads import Workload

MOST_P99 = 0.25
_QUERIES = 500  # in a trial
_TRIALS = 5  # each halves the range, which starts from 0 to the server's greatest rate
_MOST_PHOTOS = 1000


def highest_rates(
    contestants: Sequence[Contestant], workload: Workload, folder: Path
) -> dict[str, float]:
    """0 for a contestant that passed no trial."""
    files = sorted(file for file in folder.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg"))
    if not (photos := [file.read_bytes() for file in files[:_MOST_PHOTOS]]):
        raise SystemExit(f"{folder} holds no JPEG files")
    with started(contestants, workload) as servers:
        passed = dict.fromkeys(servers, 0.0)
        failed = {
            name: server.measure(workload, 1.5, 4)["rate"] for name, server in servers.items()
        }
        for _ in range(_TRIALS):  # in turns, so that a drift of the machine reaches them all
            for name, server in servers.items():
                rate = (passed[name] + failed[name]) / 2
                p99, errors = _trial(server, [*map(server.api.encode, photos)], rate)
                (passed if p99 < MOST_P99 and not errors else failed)[name] = rate
                print(f"{name:20} {rate:5.1f} a second: p99 {1000 * p99:.0f} ms, {errors} errors")
    return passed


def _trial(server: Server, payloads: list[Payload], rate: float) -> tuple[float, int]:
    """The p99 in seconds, by LoadGen's clock, and how many requests got no class."""
    answers: list[Future[Answer]] = []

    def ask(query: int, photo: int) -> Answer:
        try:
            return server.api.answer(json.loads(server.ask(server.api, payloads[photo])[1]))
        finally:
            loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(query, 0, 0)])

    def issue(queries: list[loadgen.QuerySample]) -> None:
        answers.extend(callers.submit(ask, query.id, query.index) for query in queries)

    system = loadgen.ConstructSUT(issue, lambda: None)
    library = loadgen.ConstructQSL(len(payloads), len(payloads), lambda _: None, lambda _: None)
    with ThreadPoolExecutor(_QUERIES) as callers, tempfile.TemporaryDirectory() as folder:
        logs = loadgen.LogSettings()
        logs.log_output.outdir, logs.enable_trace = folder, False
        server.resume()
        loadgen.StartTestWithLogSettings(system, library, _settings(rate), logs)
        server.pause()
        report = Path(folder, "mlperf_log_summary.txt").read_text()
    loadgen.DestroyQSL(library)
    loadgen.DestroySUT(system)
    (nanoseconds,) = re.findall(r"99\.00 percentile latency \(ns\)\s*: (\d+)", report)
    return int(nanoseconds) / 1e9, sum(bool(answer.exception()) for answer in answers)


def _settings(rate: float) -> loadgen.TestSettings:
    settings = loadgen.TestSettings()
    settings.scenario, settings.mode = loadgen.TestScenario.Server, loadgen.TestMode.PerformanceOnly
    settings.server_target_qps = rate
    settings.server_target_latency_ns = int(MOST_P99 * 1e9)
    settings.min_query_count, settings.min_duration_ms = _QUERIES, 0
    return settings
