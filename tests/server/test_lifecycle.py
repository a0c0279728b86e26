"""Ready only when warm, live unless hung, and a stop that fails nobody."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from subprocess import PIPE

import httpx
import pytest

from pixrelay.process.ports import free_ports
from tests.support.calls import PROTOCOLS, connect, metric, post_head, rest_request, send
from tests.support.services import running, transformer_for, wait_until
from tests.support.theatre import HOLD, PUPPET, pictures

ROW = [1, 2, 3]
HELD = pictures([ROW])
HOOK = """
import time
from pathlib import Path
import numpy as np

HERE = Path(__file__).parent

def wait_while(switch):
    while (HERE / switch).exists():
        time.sleep(0.01)

class Preprocess:
    def load(self, path):
        wait_while("cold")

    def process(self, body, state, collect):
        wait_while("hold" if body[1:4] == b"PNG" else "never")
        return np.float32([1.5])

    def unload(self):
        (HERE / "unloaded").touch()
"""


@pytest.fixture
def hook(tmp_path):
    (tmp_path / "own.py").write_text(HOOK)
    (tmp_path / "hold").touch()
    return ("--preprocess", tmp_path / "own.py")


def is_closed(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_a_model_is_ready_once_warm_and_dead_once_hung(tmp_path):
    for switch in ("cold", "hold"):
        (tmp_path / switch).touch()
    with (
        running(
            "predictor",
            *PUPPET,
            "--hang-timeout",
            0.5,
            env={"PUPPET_FOLDER": tmp_path},
            wait_for=None,
        ) as predictor,
        transformer_for(predictor, "grpc-v2", wait_for="/v2/health/live") as transformer,
    ):
        wait_until((tmp_path / "journal").exists, "the warm-up")
        for front in (predictor, transformer):
            assert front.status("/v2/health/live") == 200
            for path in (
                "/v2/health/ready",
                "/v2/models/puppet/ready",
                "/v1/models/puppet",
                "/ping",
            ):
                assert front.status(path) == 503
            assert {send(front, p, "puppet", pictures([ROW])).status for p in PROTOCOLS} == {503}
        (tmp_path / "cold").unlink()
        transformer.wait_for("/v2/health/ready")
        assert send(transformer, "v1", "puppet", pictures([ROW])).rows == [ROW]

        assert (
            send(transformer, "v1", "puppet", pictures([[HOLD, 0, 0]]), deadline=1.5).status == 504
        )
        wait_until(lambda: predictor.status("/v2/health/live") == 503, "liveness to fail")
        wait_until(lambda: transformer.status("/v2/health/ready") == 503, "the transformer to see")
        assert transformer.status("/v2/health/live") == 200
        (line,) = (line for line in predictor.log.splitlines() if "--hang-timeout" in line)
        assert "the model puppet" in line and "scripted_model.py" in line
        assert predictor.stop() == 0


def test_a_hung_process_method_fails_liveness_and_does_not_block_the_exit(hook):
    with running("predictor", *hook, "--hang-timeout", 0.5) as predictor:
        assert send(predictor, "v1", "own", HELD, deadline=1).status == 504
        wait_until(lambda: predictor.status("/v2/health/live") == 503, "liveness to fail", 20)
        assert predictor.stop() == 0


def test_a_predictor_that_has_used_torchvision_ends_quietly(tmp_path):
    hook = tmp_path / "hook.py"
    hook.write_text("import torchvision\nclass Preprocess:\n def process(self, data, *_): return 1")
    with running("predictor", "--preprocess", hook) as predictor:
        assert predictor.stop() == 0
        assert "stopping" in predictor.log.splitlines()[-1]


def test_sigterm_while_loading_is_a_clean_exit(hook, tmp_path):
    (tmp_path / "cold").touch()
    with running("predictor", *hook, "--drain-delay", 600, wait_for="/v2/health/live") as predictor:
        assert predictor.stop() == 0
        assert "Traceback" not in predictor.log


@pytest.mark.parametrize("which", ["predictor", "transformer"])
def test_shutdown_goes_unready_serves_on_closes_drains_and_releases(hook, tmp_path, which):
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(3))
        delay = ("--drain-delay", 2.5)
        service = stack.enter_context(running("predictor", *hook, *delay * (which == "predictor")))
        if which == "transformer":
            service = stack.enter_context(transformer_for(service, "grpc-v2", *delay))
        stack.callback((tmp_path / "hold").unlink, missing_ok=True)
        accepted = [pool.submit(send, service, p, "own", HELD) for p in PROTOCOLS]
        wait_until(lambda: metric(service, "requests_in_progress") == 3, "three requests")
        path, body = rest_request("v1", "own", [b"late"])
        uploading = stack.enter_context(connect(service))
        uploading.sendall(post_head(path, len(body)) + body[:5])

        service.process.terminate()
        wait_until(lambda: service.status("/v2/health/ready") == 503, "unreadiness")
        assert service.status("/v2/health/live") == 200
        assert send(service, "grpc", "own", [b"late"]).status == 200
        late = send(service, "v1", "own", [b"late"])
        assert late.status == 200

        wait_until(lambda: all(map(is_closed, service.ports)), "closed ports")
        uploading.sendall(body[5:])
        assert b"200 OK" in (head := uploading.recv(4096))
        assert b"connection: close" in head
        assert service.process.poll() is None
        assert not (tmp_path / "unloaded").exists()
        (tmp_path / "hold").unlink()
        assert [caller.result().status for caller in accepted] == [200] * 3
        assert service.process.wait(30) == 0
        assert "Traceback" not in service.log
    assert (tmp_path / "unloaded").exists()


def test_a_service_that_a_probe_found_ready_drains_though_its_start_has_not_ended():
    """A transformer's start ends a moment after it turns ready. Here it never ends."""
    program = """
import asyncio, sys
from pixrelay import lifecycle
from pixrelay.settings import TransformerSettings
from pixrelay_transformer.registry import RemoteRegistry

class Lingering(RemoteRegistry):
    start = asyncio.Event().wait
    def ready(self):
        return True

http, grpc = map(int, sys.argv[1:])
settings = TransformerSettings(http_port=http, grpc_port=grpc, predictor_host="x", drain_delay=600)
lifecycle.run("transformer", settings, Lingering(settings))
"""
    ports = free_ports(2)
    with subprocess.Popen([sys.executable, "-c", program, *map(str, ports)], stderr=PIPE) as child:
        try:
            wait_until(lambda: not is_closed(ports[0]), "the port")
            httpx.get(
                f"http://127.0.0.1:{ports[0]}/v2/health/ready", trust_env=False
            ).raise_for_status()
            child.terminate()
            stopping = next(line for line in child.stderr if b"stopping" in line)
        finally:
            child.kill()
    assert b"closing the ports in 600 s" in stopping
