"""Whether a second predictor, on a core of its own, doubles the rate."""

import os
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import numpy as np

from bench import apis
from bench.contestants import PIXRELAY, Command, Contestant
from bench.duel import rates_by_part, summary
from bench.server import started
from bench.workloads import Model, Workload


def two_against_one(workload: Workload, seconds: float) -> str:
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        raise SystemExit("This needs two cores.")
    with started([*map(_pinned, cores[:2])], workload) as servers, ThreadPoolExecutor(2) as pool:
        first, second = servers.values()
        with first.in_turns(workload, 2 * seconds) as one:
            with second.in_turns(workload, 2 * seconds) as other:

                def both(length: float) -> tuple[int, float]:
                    counts, times = zip(*pool.map(lambda t: t(length), (one, other)), strict=True)
                    return sum(counts), fmean(times)

                rates = rates_by_part({"two": both, "one": one}, seconds)
                second.resume()
            first.resume()
    return summary(rates["two"], rates["one"])


def _pinned(core: int) -> Contestant:
    def launch(model: Model, port: int) -> list[Command]:
        where = [f"--http-port={port}", f"--grpc-port={port + 1}", "--host=127.0.0.1"]
        predictor = [PIXRELAY, "predictor", f"--model=m={model.folder('fp32')}", *where]
        return [Command(["taskset", "--cpu-list", str(core), *predictor])]

    api = apis.Api(apis.TRITON.path, _as_tensor, lambda r: int(np.argmax(r["outputs"][0]["data"])))
    return Contestant(f"core-{core}", "", "ours", launch, api)


def _as_tensor(photo: bytes) -> apis.Payload:
    from bench.peers.common import to_tensor

    tensor = to_tensor(photo).numpy()
    return apis.v2_binary("FP32", [1, *tensor.shape], tensor.tobytes())
