"""`make sweep`: serves each family's model, and compares its answers with its own library's.

Arguments choose models by a part of their name.
"""

import argparse
import io
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from pathlib import Path

import httpx

from pixrelay.process.cpus import cpu_count
from pixrelay.process.ports import free_ports
from tests.support.services import environment, wait_until
from tests.sweep.comparing import photos, worst_gap

# The shares that must be served, of the models that their own libraries can run.
LEAST_CLASSIFIERS, LEAST_SERVED = 0.9, 0.85
ALLOWED = 0.25  # of the change that a crop of 1/16 makes
CALLERS = 16
_OPTIONS = {"classification": {"top_k": 100}, "detection": {"threshold": 0, "top_k": 1000}}
_FORKS = multiprocessing.get_context("forkserver")


def outcome(member, builders, engine):
    """`openvino`, `torch`, `refused`, `absent` or `WRONG`; the task; and a remark."""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "model")).mkdir()
        if isinstance(built := _in_builder(builders, "built", member, folder), str):
            return "absent", "", built
        flags = *built.flags, "--engine", engine, "--cache-dir", Path(scratch, "cache")
        with _serving(flags, log := Path(scratch, "log")) as http:
            if not http:
                return "refused", "", log.read_text().splitlines()[-1]
            about = http.get("/v2/models/m").json()
            task = about["properties"]["task"]
            answers = built.answers or _in_builder(builders, "pipelines_answers", member, folder)
            alone = [*range(len(answers))]
            together = [alone[caller % len(alone)] for caller in range(CALLERS)]
            with ThreadPoolExecutor(CALLERS) as callers:
                ask = partial(_ask, http, task)
                replies = [*map(ask, alone), *callers.map(ask, together)]
        lines = log.read_text().splitlines()
    if failed := [reply for reply in replies if reply.status_code != 200]:
        return "WRONG", task, f"it starts, and then answers {failed[0].text}"
    # Equal replies are compared once.
    distinct = {(i, r.content): r for i, r in zip(alone + together, replies, strict=True)}
    served = [(index, reply.json()["predictions"][0]) for (index, _), reply in distinct.items()]
    worst = worst_gap(task, served, answers)
    why = [line.partition(", as ")[2] for line in lines if "not OpenVINO" in line]
    return about["platform"] if worst < ALLOWED else "WRONG", task, " ".join([f"{worst:.3f}", *why])


def _in_builder(builders, function, *arguments):
    """By its name, so that this process needn't import torch."""
    return builders.submit(_reference, function, *arguments).result()


def _reference(function, *arguments):
    return getattr(import_module("tests.sweep.references"), function)(*arguments)


@contextmanager
def _serving(flags, log):
    """A client of `pixrelay serve`, or None if that refuses the model."""
    http_port, grpc_port = free_ports(2)
    arguments = "serve", *flags, "--model-name", "m", "--host", "127.0.0.1"
    arguments += "--http-port", http_port, "--grpc-port", grpc_port
    log.touch()
    (server := _FORKS.Process(target=_pixrelay, args=([*map(str, arguments)], log))).start()
    try:
        wait_until(lambda: not server.is_alive() or "ready: http" in log.read_text(), "it", 900)
        url = f"http://127.0.0.1:{http_port}"
        with httpx.Client(base_url=url, timeout=300, trust_env=False) as http:
            yield http if server.is_alive() else None
    finally:
        server.terminate()
        server.join()


def _pixrelay(arguments, log):
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.argv[1:] = arguments
    import_module("pixrelay.cli").main()


def _ask(http, task, index):
    return http.post("/v1/models/m:predict", params=_OPTIONS.get(task), content=_png(index))


@cache
def _png(index):
    photos()[index].save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[""])
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--workers", type=int, default=min(cpu_count(), 4))
    options = parser.parse_args()
    for name in os.environ.keys() - environment().keys():
        del os.environ[name]
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    _FORKS.set_forkserver_preload(["tests.sweep.preload"])
    groups, started = {}, time.monotonic()
    with (
        ProcessPoolExecutor(options.workers, _FORKS) as builders,
        ThreadPoolExecutor(options.workers) as pool,
    ):
        everyone = _in_builder(builders, "members")
        members = [m for m in everyone if any(part in " ".join(m) for part in options.parts)]
        for member, job in [
            (m, pool.submit(outcome, m, builders, options.engine)) for m in members
        ]:
            error = job.exception()
            result, task, remark = ("BROKEN", "", repr(error)) if error else job.result()
            groups.setdefault(member[0], []).append((result, task))
            print(f"{member[0]:24} {member[1]:48} {result:8} {task:14} {remark}", flush=True)
    print(f"in {(time.monotonic() - started) / 60:.1f} minutes:")
    return _summary(groups)


def _summary(groups):
    """Whether they pass."""
    for group, results in groups.items():
        raw = sum(task == "raw" for _, task in results)
        print(f"{group}: {dict(Counter(r for r, _ in results))}; {raw} give raw tensors")
    passes = True
    for is_pipeline in (False, True):  # the names of transformers' pipelines have hyphens
        counts = Counter(r for g in groups if ("-" in g) == is_pipeline for r, _ in groups[g])
        served, tried = counts["openvino"] + counts["torch"], counts.total() - counts["absent"]
        print(f"{served} of {tried} {'other models' if is_pipeline else 'classifiers'} are served")
        least = LEAST_SERVED if is_pipeline else LEAST_CLASSIFIERS
        passes &= not (counts["WRONG"] or counts["BROKEN"]) and served >= least * tried
    return passes


if __name__ == "__main__":
    sys.exit(not main())
