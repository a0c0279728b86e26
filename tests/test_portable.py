"""What Linux on Arm and Python 3.14 run, where a faster library has no wheels."""

import subprocess
import sys

import pytest

from tests.support.services import ROOT


@pytest.mark.parametrize(
    "files",
    [
        ["imaging/test_geometry.py", "imaging/test_formats.py", "imaging/test_colour.py"],
        ["protocol/test_round_trips.py", "protocol/test_refusals.py"],
    ],
    ids=["resizing by Pillow", "JSON by orjson"],
)
@pytest.mark.large
def test_the_same_tests_pass_without_the_faster_libraries(files):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.support.portable"]
    command += [f"tests/{file}" for file in files]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout
