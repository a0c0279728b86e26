"""The commands that run the services."""

import os
import signal
import sys
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from pixrelay.cli.options import options_for, settings_from
from pixrelay.errors import TWO_HOOKS, StartupError
from pixrelay.process import cgroups
from pixrelay.process.cpus import cpu_count
from pixrelay.process.optional import require
from pixrelay.process.ports import free_ports, listen
from pixrelay.process.supervisor import supervise, true_in_child
from pixrelay.settings import PredictorSettings, ServerSettings, TransformerSettings

_CORES_PER_WORKER = 4  # one event loop keeps about this many decoding threads busy
_BYTES_PER_WORKER = 1 << 30  # workers split the memory limit, and each must fit a large photo
_MOST_WORKERS = 8
HOP = ("predictor_host", "predictor_grpc_host", "predictor_tls", "predictor_ca", "input_name")


def _run(service: str, settings: ServerSettings, *arguments: object, **options: bool) -> None:
    # Until the ports open there is nothing to drain, so exit at once. In a container, PID 1 ignores
    # SIGTERM unless it has a handler.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    # Before numpy loads: its BLAS would start a thread for every core of the node.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", str(cpu_count()))
    # Pillow zeroes blocks of its default size while it holds the GIL. Larger blocks come zeroed
    # from the kernel, which makes a large PNG about 25% slower, but blocks no other request.
    os.environ.setdefault("PILLOW_BLOCK_SIZE", "64m")
    registry = require(f"pixrelay_{service}.registry").create(settings, *arguments)
    import_module("pixrelay.lifecycle").run(service, settings, registry, **options)


def _check_ports(settings: ServerSettings) -> None:
    with listen(settings, "http_port"), listen(settings, "grpc_port"):
        pass


def _transformers(settings: TransformerSettings, cores: int) -> list[partial[None]]:
    memory = settings.memory_limit or cgroups.memory_limit() or sys.maxsize
    fitting = min(cores // _CORES_PER_WORKER, memory // _BYTES_PER_WORKER, _MOST_WORKERS)
    count = settings.workers or max(1, fitting)
    settings = replace(settings, workers=count)
    return [
        partial(_run, "transformer", settings, announce=index == 0, share_ports=count > 1)
        for index in range(count)
    ]


@click.command()
@options_for(PredictorSettings)
def predictor(**values: Any) -> None:
    """Run a model on tensors or images."""
    settings = settings_from(PredictorSettings, values)
    _check_ports(settings)
    _run("predictor", settings)


@click.command()
@options_for(TransformerSettings)
def transformer(**values: Any) -> None:
    """Turn images into tensors, and forward them to a predictor."""
    settings = settings_from(TransformerSettings, values)
    _check_ports(settings)
    first, *others = workers = _transformers(settings, cpu_count())
    if others:
        supervise([workers])
    else:
        first()


@click.command()
@options_for(PredictorSettings, TransformerSettings, without=HOP)
def serve(**values: Any) -> None:
    """Run a transformer and its predictor together."""
    front = settings_from(TransformerSettings, values)
    back = settings_from(PredictorSettings, values)
    _check_ports(front)
    if back.preprocess and _replaces_model(back.preprocess):
        _run("predictor", back)
        return
    if back.preprocess and back.config and true_in_child(partial(_config_has_hooks, back)):
        raise StartupError(TWO_HOOKS)
    http_port, grpc_port = free_ports(2)
    back = replace(
        back,
        host="127.0.0.1",
        http_port=http_port,
        grpc_port=grpc_port,
        preprocess=None,
        tls_cert=None,
        tls_key=None,
        drain_delay=0,
        record=None,  # the transformer receives the photos
        record_share=PredictorSettings.record_share,
        record_below=None,
        # The user's limit is for callers: tensors are larger than the photos that they come from.
        max_body_bytes=max(back.max_body_bytes * 8, PredictorSettings.max_body_bytes),
    )
    front = replace(
        front,
        predictor_host=f"127.0.0.1:{http_port}",
        predictor_grpc_host=f"127.0.0.1:{grpc_port}",
        # It learns these from the predictor.
        model_name=None,
        task=None,
        scores=None,
        recipe=None,
        labels=None,
        config=None,
    )
    # Most of the cores go to the model.
    transformers = _transformers(front, cpu_count() // 4)
    if front.preprocess:  # the hook's `load` is given the model, which only the predictor knows
        _, path = import_module("pixrelay.process.user_code").hook_model(back.model)
        transformers = [partial(run, path) for run in transformers]
    predictor = partial(_run, "predictor", back, bool(front.preprocess), announce=False)
    supervise([[predictor], transformers])


def _config_has_hooks(settings: ServerSettings) -> bool:
    """Run it in a child process, since the services must be the first to import numpy."""
    return bool(import_module("pixrelay.model.config_file").has_hooks(settings))


def _replaces_model(hook: Path) -> bool:
    """A hook with `process` is the model, and leaves nothing to forward."""

    def defines_process() -> bool:
        return bool(import_module("pixrelay.serving.hooks").defines_process(hook))

    return true_in_child(defines_process)  # we could not fork safely after running user code
