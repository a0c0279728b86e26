"""Forks the loader's child from a process that has its imports, which saves seconds each time."""

import multiprocessing
from types import SimpleNamespace

from pixrelay_predictor.loading import subprocess

IMPORTS = [
    "pixrelay_predictor.loading",
    "pixrelay_predictor.onnx.examination",
    "pixrelay_predictor.analysis.onnx_preprocessing",
]
# These read the files beside an export, and bring torch and transformers with them.
FOR_SIDECARS = [
    "pixrelay_predictor.formats.hub.detectors",
    "pixrelay_predictor.formats.hub.processors",
]


def starter(method):
    """In place of `subprocess.start`. Only a process without threads may use the method `fork`."""
    context = multiprocessing.get_context(method)
    multiprocessing.set_forkserver_preload([*IMPORTS, *FOR_SIDECARS, __name__])

    def start(pipe):
        (child := context.Process(target=_work_for, args=(pipe,))).start()
        return SimpleNamespace(
            pid=child.pid,
            poll=lambda: child.exitcode,
            wait=lambda: child.join() or child.exitcode,
            kill=child.kill,
        )

    return start


def _work_for(pipe):
    subprocess.work_for(pipe.fileno())
