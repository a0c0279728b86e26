"""Starts a process by forking one that has already imported the libraries, which saves seconds.

Tests opt in with the marker `warm_starts`. Our own modules are imported anew in each process, but
its memory and its `sys.modules` hold libraries that it might never have loaded, and it is not its
caller's child. So a test of what a process imports, inherits or holds in memory must not opt in.

multiprocessing's fork server won't do. A service takes its parent there for a supervisor, and it
could not ask that server for children of its own.
"""

import atexit
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

# Nothing here may start a thread. prometheus_client is left out, as a service sets it up first.
_LIGHT = """
    aiohttp asyncio click grpc numpy PIL.Image pydantic.main pydantic.dataclasses
    starlette.applications uvicorn uvloop yaml
"""
# The predictor's package comes first, because it turns off the others' telemetry.
_HEAVY = f"""
    pixrelay_predictor {_LIGHT} openvino onnx onnxruntime torch torchvision timm
    torch.export._trace torch.export.pt2_archive transformers.modeling_utils
    transformers.models.auto.image_processing_auto transformers.models.auto.modeling_auto
"""
# Python and the libraries read these variables only once.
_READ_AT_START = ("PYTHON", "HF_", "TRANSFORMERS_", "TORCH_", "OMP_", "CUDA_", "GRPC_", "XDG_")
_READ_AT_START += ("LD_", "MALLOC_", "LANG", "LC_", "HOME", "TMPDIR", "SSL_")
_LOADS_MODELS = {"predictor", "serve", "check", "optimize"}
_LOADER = "pixrelay_predictor.loading.subprocess"
_usual_variables = _left_by_earlier_tests = None
_is_on = False
_status = 1


class Forked:
    """What the tests and the loader use of a `subprocess.Popen`."""

    def __init__(self, server, args, env, cwd, descriptors):
        self.args, self.returncode = args, None
        self._replies, theirs = _socket_pair()
        request = json.dumps([args, env, str(cwd)]).encode()
        with theirs:
            socket.send_fds(server, [request], [theirs.fileno(), *descriptors])
        self.pid = int(self._replies.recv(32))

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self.returncode is None:
            replies = select.poll()
            replies.register(self._replies, select.POLLIN)
            if not replies.poll(None if timeout is None else 1000 * timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._replies:
                self.returncode = int(self._replies.recv(32))
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def note_environment():
    """The servers will start with these variables, whatever a test has changed by then."""
    global _usual_variables
    _usual_variables = _read_at_start(os.environ)


@contextmanager
def turned(on):
    """Covers the commands that tests run, and the children of a loader in this process."""
    global _is_on, _left_by_earlier_tests
    if on:
        _left_by_earlier_tests = _read_at_start(os.environ)
    before, _is_on = _is_on, on
    try:
        with patch(f"{_LOADER}.start", _start_our_child) if on else nullcontext():
            yield
    finally:
        _is_on = before


def suits(args, env):
    """Whether `pixrelay ARGS` would do the same in a forked process as in a new one."""
    has_limit = any("memory-limit" in arg for arg in args) or "PIXRELAY_MEMORY_LIMIT" in env
    sets_none = _read_at_start(env) in (_usual_variables, _left_by_earlier_tests)
    return _is_on and sets_none and not has_limit


def start_command(args, env, cwd, stdout, stderr):
    # A repository collects garbage after each change, which is slow among torch's objects.
    is_heavy = args[0] in _LOADS_MODELS and not any("model-repository" in arg for arg in args)
    descriptors = stdout.fileno(), stderr.fileno(), _server(_HEAVY).fileno()
    return Forked(_server(_HEAVY if is_heavy else _LIGHT), args, env, cwd, descriptors)


def _start_child(server, pipe):
    return Forked(server, None, dict(os.environ), Path.cwd(), (1, 2, pipe))


def _start_our_child(pipe):
    return _start_child(_server(_HEAVY), pipe.fileno())


def _fork_children_from(server):
    """This can't patch the loader, which a service must import in its own time, if at all."""

    class Popen(subprocess.Popen):
        def __new__(cls, args, *_, pass_fds=(), **__):
            is_loaders = _LOADER in str(args)
            return _start_child(server, *pass_fds) if is_loaders else super().__new__(cls)

    subprocess.Popen = Popen


def _read_at_start(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}


def _socket_pair():
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


@cache
def _server(libraries):
    """Gives the socket for requests. The server ends when the last holder of that has."""
    ours, theirs = _socket_pair()
    env = {name: value for name, value in os.environ.items() if not name.startswith(_READ_AT_START)}
    with theirs:
        command = [sys.executable, "-P", __file__, *libraries.split()]
        process = subprocess.Popen(command, stdin=theirs, env=env | _usual_variables)
    atexit.register(lambda: process.kill() or process.wait())
    return ours


def _next_request():
    """Serves requests, and returns only in each new process."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the watchers
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, descriptors, *_ = socket.recv_fds(requests, 1 << 20, 4)
            if not request:
                os._exit(0)
            if not os.fork():
                break
            for descriptor in descriptors:
                os.close(descriptor)
    # Only a parent learns an exit status, so this one stays as a watcher.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    replies, *passed = descriptors
    if pid := os.fork():
        try:
            for descriptor in (0, *passed):
                os.close(descriptor)
            os.write(replies, b"%d" % pid)
            os.write(replies, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    os.close(replies)
    return *json.loads(request), *passed


def _become(args, env, cwd, stdout, stderr, channel):
    """`channel` is a command's socket to the server, or a loader's child's pipe to its parent."""
    global _status
    for standard, descriptor in enumerate((os.open(os.devnull, os.O_RDONLY), stdout, stderr)):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.modules["numpy"].random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if args is None:
        import_module(_LOADER).work_for(channel)
    _fork_children_from(socket.socket(fileno=channel))
    sys.path.insert(0, cwd)
    sys.argv[1:] = args
    try:
        runpy.run_module("pixrelay", run_name="__main__", alter_sys=True)
    except SystemExit as end:
        _status = end.code if isinstance(end.code, int) else int(end.code is not None)
        raise


def _end():
    """Skips Python's last step, which takes every library apart."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(_status)


if __name__ == "__main__":
    atexit.register(_end)  # the first to be registered runs last
    gc.disable()
    for library in sys.argv[1:]:
        import_module(library)
    gc.freeze()  # or each process's collector would walk, and so copy, all of it
    gc.enable()
    _become(*_next_request())
