"""Starts the real commands as processes, on free loopback ports."""

import os
import re
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from pixrelay.process.ports import free_ports
from tests.support import warm_starts

ROOT = Path(__file__).parents[2]
# Another environment's Python keeps the services at versions that the test tools would raise.
PIXRELAY = [os.environ.get("PIXRELAY_TEST_PYTHON", sys.executable), "-m", "pixrelay"]
HOPS = ("grpc-v2", "v2", "v1")
_TLS = ssl.create_default_context()  # or each client would read every authority's certificate


def wait_until(condition, what, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return result


def environment(extra=None):
    """Without the settings that a developer's shell may hold."""
    ours = ("PIXRELAY_", "PREDICTOR_", "STORAGE_URI", "OTEL_", "AWS_", "S3_", "AZURE_", "GOOGLE_")
    clean = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
    return clean | {k: str(v) for k, v in (extra or {}).items()}


def run(*args, env=None, timeout=240, cwd=ROOT):
    """A command that ends by itself."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = _start(args, env, cwd, stdout, stderr)
        try:
            status = process.wait(timeout)
        finally:
            process.kill()
        stdout.seek(0), stderr.seek(0)
        return subprocess.CompletedProcess(process.args, status, stdout.read(), stderr.read())


def _start(args, env, cwd, stdout, stderr, prefix=()):
    args, env = [*map(str, args)], environment(env)
    if not prefix and PIXRELAY[0] == sys.executable and warm_starts.suits(args, env):
        return warm_starts.start_command(args, env, cwd, stdout, stderr)
    command = [*map(str, prefix), *PIXRELAY, *args]
    return subprocess.Popen(command, cwd=cwd, env=env, stdout=stdout, stderr=stderr)


class Running:
    def __init__(self, command, *args, env=None, ports=None, cores=None, prefix=(), cwd=ROOT):
        """`prefix` is a command that ends by becoming the service."""
        self.ports = self.http_port, self.grpc_port = ports or free_ports(2)
        self.host = f"127.0.0.1:{self.http_port}"
        self.grpc_host = f"127.0.0.1:{self.grpc_port}"
        self.url = f"http://{self.host}"
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=_TLS)
        self._log = tempfile.NamedTemporaryFile(prefix="pixrelay-test-")  # noqa: SIM115
        listen = ("--http-port", self.http_port, "--grpc-port", self.grpc_port)
        pinned = ("taskset", "--cpu-list", ",".join(map(str, cores))) if cores else ()
        args = command, *listen, *args
        self.process = _start(args, env, cwd, self._log, self._log, (*prefix, *pinned))

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def status(self, path):
        assert self.process.poll() is None, f"the service exited:\n{self.log}"
        with suppress(httpx.TransportError):
            return self.http.get(path).status_code

    def wait_for(self, path, **limits):
        wait_until(lambda: self.status(path) == 200, path, **limits)

    def stop(self):
        """SIGTERM; returns the exit status."""
        self.http.close()
        self.process.terminate()
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()


@contextmanager
def running(command, *args, wait_for="/v2/health/ready", **options):
    service = Running(command, *args, **options)
    try:
        if wait_for:
            service.wait_for(wait_for)
        yield service
    except Exception:
        print(service.log)
        raise
    finally:
        service.stop()


def transformer_for(predictor, hop, *args, env=None, **options):
    """Wired as the chart wires it: by variables, with both hosts set."""
    wiring = {
        "PREDICTOR_HOST": predictor.host,
        "PREDICTOR_GRPC_HOST": predictor.grpc_host,
        "PREDICTOR_PROTOCOL": hop,
    }
    return running("transformer", *args, env=wiring | (env or {}), **options)


@contextmanager
def every_front(predictor, *args):
    """The predictor itself, and a transformer before it for each hop, by name."""
    with (
        transformer_for(predictor, "grpc-v2", *args, wait_for=None) as by_grpc,
        transformer_for(predictor, "v2", *args, wait_for=None) as by_v2,
        transformer_for(predictor, "v1", *args, wait_for=None) as by_v1,
    ):
        fronts = {"predictor": predictor, "grpc-v2": by_grpc, "v2": by_v2, "v1": by_v1}
        for front in fronts.values():
            front.wait_for("/v2/health/ready")
        yield fronts
        for hop in HOPS:  # they stop side by side
            fronts[hop].process.terminate()


def mib(service, field="VmRSS"):
    status = Path(f"/proc/{service.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1024


def peak_mib(service):
    """The kernel's own high-water mark, which misses no spike."""
    return mib(service, "VmHWM")


def reset_peak(service):
    Path(f"/proc/{service.process.pid}/clear_refs").write_text("5")
