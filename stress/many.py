"""Many models behind one predictor, which loads each on demand."""

import asyncio
import os
import time
from collections import Counter
from dataclasses import replace
from statistics import median

import numpy as np
import psutil

from pixrelay.process import malloc
from pixrelay.settings import MIB
from pixrelay_predictor.analysis.photos import SAMPLE_PHOTO  # its package turns telemetry off
from pixrelay_predictor.engines.openvino_engine import core
from pixrelay_predictor.openvino import folder as folders
from pixrelay_predictor.registry.repository import POLL_EVERY
from stress.container import container
from stress.load import connection
from tests.support.calls import metric
from tests.support.services import run, running

RESNET = "timm/resnet18.a1_in1k"
MODELS, CALLERS, SECONDS, LIMIT = 100, 8, 300, 1024 * MIB
SMALL_MODELS = 10, 1000
PHOTO = SAMPLE_PHOTO.read_bytes()


def _resnet(folder):
    done = run("optimize", "--model", RESNET, "--output", optimized := folder / "resnet")
    assert done.returncode == 0, done.stderr
    return folders.read(optimized).conversion


def _write(conversion, repository, count, *, uncached=False):
    """The last layer of model N has another bias, so that it always answers class N."""
    from openvino import opset13 as ops

    for number in range(count):
        graph = conversion.graph.clone()
        last = next(op for op in reversed(graph.get_ordered_ops()) if op.get_type_name() == "Add")
        bias = last.input_value(1).get_node().get_data().copy()
        bias.flat[number] += 100
        last.input(1).replace_source_output(ops.constant(bias).output(0))
        (version := repository / f"m{number}" / "1").mkdir(parents=True)
        folders.write(replace(conversion, graph=graph), f"m{number}", version)
        if uncached:  # or its pages would count against our cgroup, and not the predictor's
            with (version / folders.WEIGHTS).open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _small(resnet):
    """With the ResNet's contract and labels: the mean colour, and one layer."""
    import openvino as ov
    from openvino import opset13 as ops

    images = ops.parameter(resnet.graph.input(0).get_partial_shape(), np.float32)
    weights = np.random.default_rng(0).normal(size=(3, 1000)).astype(np.float32)
    products = ops.matmul(ops.reduce_mean(images, [2, 3]), weights, False, False)
    graph = ov.Model([ops.add(products, np.zeros((1, 1000), np.float32))], [images])
    return replace(resnet, graph=graph, rewrites=())


def _predictor(repository, *flags, **options):
    flags = "--model-repository", repository, "--model-control", "lazy", *flags
    # The copies take gigabytes, which would push the user's own conversions out of their cache.
    return running("predictor", *flags, "--cache-dir", repository.parent / "cache", **options)


async def _ask(post, number):
    """The status, or "wrong", and the seconds that it took."""
    started = time.monotonic()
    reply = await post(f"/v1/models/m{number}:predict", PHOTO)
    is_wrong = reply.status == 200 and reply.rows[0][0]["index"] != number
    return "wrong" if is_wrong else reply.status, time.monotonic() - started


async def _answered(post, number):
    status, seconds = await _ask(post, number)
    assert status == 200, f"m{number}: {status}"
    return seconds


async def lazy(report, folder, length):
    _write(_resnet(folder), repository := folder / "resnets", MODELS, uncached=True)
    await _by_zipf(report, repository, SECONDS * length)
    await _first_request(report, repository)


async def _by_zipf(report, repository, seconds):
    outcomes, asked, most = [], set(), Counter()
    shares = 1 / np.arange(1, MODELS + 1)

    async def call(seed):
        rng = np.random.default_rng(seed)
        async with connection(pod, "v1") as post:
            while time.monotonic() < end and pod.process.poll() is None:
                asked.add(number := int(rng.choice(MODELS, p=shares / shares.sum())))
                outcomes.append(await _ask(post, number))

    async def watch():
        nonlocal most
        while time.monotonic() < end and pod.process.poll() is None:
            most |= {"bytes": malloc.resident_of(process.pid), "threads": process.num_threads()}
            await asyncio.sleep(0.02)

    with container(LIMIT) as inside, _predictor(repository, **inside) as pod:
        process, end = psutil.Process(pod.process.pid), time.monotonic() + seconds
        await asyncio.gather(watch(), *map(call, range(CALLERS)))
        is_alive, traces = pod.process.poll() is None, pod.log.count("Traceback")
        loads = metric(pod, "model_loads_total") if is_alive else 0
    figure = f"at most {most['bytes'] / MIB:.0f} MiB and {most['threads']} threads"
    report.check(
        f"{MODELS} ResNet-18s in {LIMIT // MIB} MiB",
        f"{figure}, {loads:.0f} loads of {len(asked)} models, {traces} tracebacks"
        + ("" if is_alive else "; killed"),
        "alive, none",
        is_alive and not traces,
    )
    statuses = Counter(status for status, _ in outcomes)
    answered = statuses[200] / len(outcomes)
    middle, tail = np.percentile([spent for _, spent in outcomes], (50, 99))
    report.check(
        f"{CALLERS} callers by Zipf's law",
        f"{dict(statuses)}, {answered:.2%} answered, {statuses[200] / seconds:.1f} a second, "
        f"median {middle:.2f} s, 99th percentile {tail:.2f} s",
        "none wrong, 99%",
        answered >= 0.99 and not statuses["wrong"],
    )


async def _first_request(report, repository):
    """Two models evict each other. The bare compilation takes turns with them."""
    firsts, warms, bares = [], [], []
    file = repository / "m0" / "1" / folders.GRAPH
    with _predictor(repository, "--max-loaded-models", 1) as pod:
        async with connection(pod, "v1") as post:
            for turn in range(12):
                firsts.append(await _answered(post, turn % 2))
                warms += [await _answered(post, turn % 2) for _ in range(3)]
                started = time.monotonic()
                compiled = core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
                bares.append(time.monotonic() - started)
                del compiled
    first, warm, bare = (1000 * median(times) for times in (firsts[2:], warms, bares))
    report.check(
        "a first request",
        f"{first:.0f} ms; a warm one {warm:.0f} ms, the bare compilation {bare:.0f} ms",
        f"{5 * warm + bare:.0f} ms",
        first < 5 * warm + bare,
    )


async def many(report, folder, length):
    small = _small(_resnet(folder))
    for count in SMALL_MODELS:
        _write(small, repository := folder / str(count), count)
        started = time.monotonic()
        with container(LIMIT) as inside, _predictor(repository, **inside) as pod:
            start_up, process = time.monotonic() - started, psutil.Process(pod.process.pid)
            before = _size_of(process)
            async with connection(pod, "v1") as post:
                outcomes = [await _ask(post, number) for number in range(count)]
            after, polls = _size_of(process), max(1, round(4 * length))
            used = sum(process.cpu_times()[:2])
            await asyncio.sleep(polls * POLL_EVERY)
            poll = (sum(process.cpu_times()[:2]) - used) / polls
            threads = process.num_threads()
        statuses = Counter(status for status, _ in outcomes)
        report.check(
            f"{count} small models",
            f"ready in {start_up:.1f} s with {before}; after a request to each, {after}, "
            f"{dict(statuses)}, median {1000 * median(spent for _, spent in outcomes):.0f} ms; "
            f"{1000 * poll:.0f} ms of CPU from one poll to the next",
            "200 only, 64 threads and two for each core, a tenth of a core",
            statuses.keys() == {200}
            and threads <= 64 + 2 * os.cpu_count()
            and poll < POLL_EVERY / 10,
        )
    await _cycles(report, folder / "10", round(3000 * length))


async def _cycles(report, repository, count):
    """Each request evicts one model and loads another."""
    with _predictor(repository, "--max-loaded-models", 1) as pod:
        process, marks = psutil.Process(pod.process.pid), []
        async with connection(pod, "v1") as post:
            for cycles in (200, count):
                for turn in range(cycles):
                    await _answered(post, turn % 10)
                marks.append((malloc.resident_of(process.pid), process.num_fds()))
    (before, files_before), (after, files) = marks
    report.check(
        f"{count} loads and evictions",
        f"from {before / MIB:.1f} to {after / MIB:.1f} MiB, and {files_before} to {files} files",
        "10 MiB more, 10 files more",
        after - before < 10 * MIB and files - files_before < 10,
    )


def _size_of(process):
    return f"{malloc.resident_of(process.pid) / MIB:.0f} MiB and {process.num_threads()} threads"
