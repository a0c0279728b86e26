"""Prometheus metrics. The number of series is bounded, whatever callers send."""

import logging
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from functools import cache
from http.client import HTTPConnection, HTTPException
from typing import Any

import numpy as np
import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Summary, multiprocess
from prometheus_client.registry import Collector

from pixrelay.errors import quoted
from pixrelay.process import shared_state
from pixrelay.process.threads import in_daemon_thread
from pixrelay.settings import ServerSettings, TransformerSettings

log = logging.getLogger(__name__)

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_SCORES = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1)
_REPOSITORY_LINE = re.compile(rb"(?m)^(?:# \w+ )?pixrelay_(?:repository|store|models?)_.*\n")
_WAIT_FOR_PREDICTOR = 5.0

_REQUESTS = Counter(
    "pixrelay_requests", "Inference requests, by HTTP status.", ["model", "protocol", "status"]
)
_LATENCY = Histogram("pixrelay_request_seconds", "Time to an answer.", ["model"], buckets=_SECONDS)
_STAGES = Histogram(
    "pixrelay_stage_seconds", "Time by stage.", ["model", "stage"], buckets=_SECONDS
)
_BY_VERSION = ["model", "version"]
_VERSION_REQUESTS = Counter(
    "pixrelay_version_requests", "Inference requests, by version.", [*_BY_VERSION, "status"]
)
_VERSION_LATENCY = Histogram(
    "pixrelay_version_request_seconds", "Time to an answer.", _BY_VERSION, buckets=_SECONDS
)
_TOP_SCORE = Histogram(
    "pixrelay_version_top_score", "The highest score for a photo.", _BY_VERSION, buckets=_SCORES
)
RECORDED = Counter("pixrelay_recorded_photos", "Photos that --record wrote, with their answers.")
_DROPPED = Counter("pixrelay_recording_dropped_photos", "Photos that --record lost.", ["reason"])
DROPPED = {reason: _DROPPED.labels(reason) for reason in ("queue", "full", "store")}
IN_PROGRESS = Gauge("pixrelay_requests_in_progress", "Admitted.", multiprocess_mode="livesum")
QUEUE_ROWS = Gauge("pixrelay_queue_rows", "Rows waiting for the model.", ["model"])
WAITED = Counter("pixrelay_row_wait_seconds", "Its rate is the mean of rows waiting.", ["model"])
BATCH_ROWS = Histogram("pixrelay_batch_rows", "Rows in a batch.", ["model"], buckets=_ROWS)
PREDICTORS_READY = Gauge("pixrelay_predictors_ready", "Addresses.", multiprocess_mode="livemin")
_NUMBERS = Summary("pixrelay_custom_value", "Numbers that a hook reported.", ["model", "name"])
_WORDS = Counter(
    "pixrelay_custom_enum", "Strings that a hook reported.", ["model", "name", "value"]
)
RETRIES = Counter("pixrelay_retries", "Calls to a predictor that were made again.")


@cache
def _labelled(metric: Counter | Histogram | Summary, *labels: str | int) -> Any:
    return metric.labels(*labels)


_MOST_MODELS = 256  # bounds the series: a third-party predictor may accept any name
_models: set[str] = set()
_MOST_VERSIONS = 1024  # of all models, over the life of the process
_versions: set[tuple[str, str]] = set()

# Recording requests 32 at a time saves about 2% of the CPU with a trivial model. A scrape flushes
# the backlog, but only its own worker's, so several workers record at once instead.
_HAS_OTHER_WORKERS = "PROMETHEUS_MULTIPROC_DIR" in os.environ
_waiting: list[tuple[str, str, str, int, float, dict[str, float], Sequence[float | None]]] = []


def model_label(name: str) -> str:
    """Its name, or `other` once too many models have series of their own."""
    _models.add(label := name if name in _models or len(_models) < _MOST_MODELS else "other")
    return label


def record(
    name: str,
    version: str,
    protocol: str,
    status: int,
    seconds: float,
    stages: dict[str, float],
    top_scores: Sequence[float | None],
) -> None:
    _waiting.append((name, version, protocol, status, seconds, stages, top_scores))
    if _HAS_OTHER_WORKERS or len(_waiting) > 32:
        _count_waiting()


def _count_waiting() -> None:
    for name, version, protocol, status, seconds, stages, top_scores in _waiting:
        model = model_label(name)
        _labelled(_REQUESTS, model, protocol, status).inc()
        if status == 200:  # quick refusals would flatter the percentiles
            _labelled(_LATENCY, model).observe(seconds)
            for stage, spent in stages.items():
                _labelled(_STAGES, model, stage).observe(spent)
        if version:
            version = _version_label(model, version)
            _labelled(_VERSION_REQUESTS, model, version, status).inc()
            if status == 200:
                _labelled(_VERSION_LATENCY, model, version).observe(seconds)
        for score in top_scores:
            if score is not None:
                _labelled(_TOP_SCORE, model, version).observe(score)
    _waiting.clear()


def _version_label(model: str, version: str) -> str:
    if (model, version) not in _versions and len(_versions) >= _MOST_VERSIONS:
        version = "other"
    _versions.add((model, version))
    return version


_MOST_CUSTOM_SERIES = 1000
_custom_series: set[tuple[str, ...]] = set()
_reported_faults: set[type[Exception]] = set()


def record_statistics(model: str, statistics: Mapping[str, Any]) -> None:
    """A hook's `collect_custom_statistics_fn`. Series past the limit are counted as `other`."""
    for name, reported in statistics.items():
        try:
            for value in np.ravel(reported).tolist():
                _record_statistic(model, name, value)
        except (ValueError, OverflowError) as error:
            if type(error) not in _reported_faults:
                _reported_faults.add(type(error))
                log.warning("a hook's statistic %s is dropped: %s", quoted(name), error)


def _record_statistic(model: str, name: object, value: object) -> None:
    """Refuses a value that would corrupt a series, or the whole page, until a restart."""
    is_number = isinstance(value, int | float)
    if isinstance(value, int | float) and not math.isfinite(value):
        raise ValueError(f"{value} is not a finite number")
    labels = tuple(str(text)[:100] for text in ([name] if is_number else [name, value]))
    "".join(labels).encode()
    if labels not in _custom_series and len(_custom_series) >= _MOST_CUSTOM_SERIES:
        labels = ("other",) * len(labels)
    _custom_series.add(labels)
    if is_number:
        _labelled(_NUMBERS, model, *labels).observe(value)
    else:
        _labelled(_WORDS, model, *labels).inc()


class _Processes(Collector):
    """The library's `process_*` series, which it leaves out when there are several workers."""

    def collect(self) -> Iterable[prometheus_client.Metric]:
        each = [
            prometheus_client.ProcessCollector(pid=lambda pid=worker.pid: pid, registry=None)  # type: ignore[misc]
            for worker in shared_state.workers
        ]
        for first, *others in zip(*filter(None, (one.collect() for one in each)), strict=False):
            combine = min if first.name == "process_start_time_seconds" else sum
            value = combine(metric.samples[0].value for metric in (first, *others))
            first.samples = [first.samples[0]._replace(value=value)]
            yield first


def exposition() -> bytes:
    _count_waiting()
    if not _HAS_OTHER_WORKERS:
        return prometheus_client.generate_latest()
    every_worker = CollectorRegistry()
    multiprocess.MultiProcessCollector(every_worker)  # type: ignore[no-untyped-call]
    every_worker.register(_Processes())
    every_worker.register(prometheus_client.PLATFORM_COLLECTOR)
    return prometheus_client.generate_latest(every_worker)


async def page(settings: ServerSettings) -> bytes:
    """The /metrics page. Under `serve` it adds the private predictor's repository series."""
    if isinstance(settings, TransformerSettings) and shared_state.has_other_service():
        return exposition() + await in_daemon_thread(_of_repository, str(settings.predictor_host))
    return exposition()


def _of_repository(address: str) -> bytes:
    with closing(HTTPConnection(address, timeout=_WAIT_FOR_PREDICTOR)) as connection:
        try:
            connection.request("GET", "/metrics")
            return b"".join(_REPOSITORY_LINE.findall(connection.getresponse().read()))
        except (OSError, HTTPException):  # it is still starting
            return b""
