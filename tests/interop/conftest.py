import json
import os
import signal
import subprocess
from contextlib import suppress
from types import SimpleNamespace

import grpc
import httpx
import pytest

from bench.venvs import ensure, python_of
from pixrelay.process.ports import free_ports
from tests.support.services import HOPS, ROOT, wait_until


@pytest.fixture(scope="module")
def kserve_python():
    ensure("kserve")  # `make test` has done this already
    return python_of("kserve")


@pytest.fixture(scope="module")
def kserve(kserve_python, tiny_fronts, tmp_path_factory):
    """KServe's predictor, and its transformer before our predictor for each hop, by name."""
    ours, ports = tiny_fronts["predictor"], free_ports(8)
    plan = {
        name: {"ports": ports[2 * n : 2 * n + 2]} for n, name in enumerate(("predictor", *HOPS))
    }
    for hop in HOPS:
        plan[hop] |= {"hop": hop, "predictor": ours.grpc_host if hop == "grpc-v2" else ours.host}
    servers = {
        name: SimpleNamespace(host=f"127.0.0.1:{http}", grpc_host=f"127.0.0.1:{rpc}")
        for name, server in plan.items()
        for http, rpc in [server["ports"]]
    }
    log = tmp_path_factory.mktemp("kserve") / "log"
    with log.open("w") as output:
        command = [
            kserve_python,
            ROOT / "tests/interop/kserve_apps.py",
            json.dumps([*plan.values()]),
        ]
        process = subprocess.Popen(command, stdout=output, stderr=output, process_group=0)

    def answering():
        assert process.poll() is None, log.read_text()
        with suppress(httpx.TransportError):
            return all(httpx.get(f"http://{s.host}", trust_env=False) for s in servers.values())

    try:
        wait_until(answering, "KServe")
        with grpc.insecure_channel(servers["predictor"].grpc_host) as channel:
            grpc.channel_ready_future(channel).result(60)
        yield servers
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
