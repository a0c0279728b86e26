import signal
import time

import psutil

from bench.contestants import Command
from bench.processes import ProcessTree, end


def test_a_paused_child_in_its_own_group_that_ignores_sigterm_is_ended(tmp_path):
    script = "trap '' TERM; setsid sh -c 'touch ready; exec sleep 30' & exec sleep 30"
    tree = ProcessTree([Command(["sh", "-c", script])], tmp_path, tmp_path / "log")
    try:
        deadline = time.monotonic() + 10
        while not ((tmp_path / "ready").exists() and len(tree.members()) == 2):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        members = tree.members()
        tree.send(signal.SIGSTOP)
        while {process.status() for process in members} != {psutil.STATUS_STOPPED}:
            assert time.monotonic() < deadline
            time.sleep(0.02)
    finally:
        end([tree], grace=0.1)
    assert tree.has_exited()
    assert all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in members)
