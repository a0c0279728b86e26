"""Runs a script beside Ultralytics, SAHI, supervision and pycocotools, in their own environment.

`make test-large` installs them, so a test that uses this is marked `large`.
"""

import json
import os
import subprocess

from bench.venvs import python_of

# Ultralytics reports usage, and installs packages by itself, unless it is told not to.
OFFLINE = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}


def run_reference(script, *args, folder):
    """Runs the script in `folder`, and returns the JSON on the last line that it prints."""
    done = subprocess.run(
        [python_of("references"), script, *map(str, args)],
        cwd=folder,
        env=os.environ | OFFLINE | {"YOLO_CONFIG_DIR": str(folder)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])
