"""Converts a model in a process of its own, for a predictor that is serving others.

While torch captures a module, it patches every module of the process. A second process also keeps
the conversion off our interpreter's lock, and takes its memory and any crash away with it.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from pixrelay.errors import StartupError, first_line
from pixrelay.process import logs
from pixrelay.process.optional import how_to_install
from pixrelay.settings import ServerSettings

_MOST_MINUTES = 20  # no other model loads meanwhile


def in_subprocess(work: Callable[[], None], scratch: Path) -> None:
    """`work` must be picklable. Any failure is a StartupError."""
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=scratch) as file:
        command = [sys.executable, "-P", "-m", __name__, file.name]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as child:
            assert child.stdin
            pickle.dump(work, child.stdin)
            child.stdin.flush()
            try:
                status = child.wait(60 * _MOST_MINUTES)
            except subprocess.TimeoutExpired:
                child.kill()
                raise StartupError(f"converting it took over {_MOST_MINUTES} minutes") from None
            if status:
                cause = "was killed, perhaps for memory" if status == -9 else f"ended with {status}"
                raise StartupError(f"the process that converts it {cause}")
        if error := pickle.loads(Path(file.name).read_bytes()):
            raise error


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    logs.configure("predictor", ServerSettings(log_level="warning"))
    work = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        result = work()
    except StartupError as error:
        result = error  # a pickle keeps its type and message
    except (Exception, SystemExit) as error:
        result = StartupError(how_to_install(error) or first_line(error))
    Path(sys.argv[1]).write_bytes(pickle.dumps(result))
    sys.stdout.flush()
    os._exit(0)  # the model's code may have left threads behind
