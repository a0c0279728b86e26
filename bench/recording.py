"""Recording to SeaweedFS. `python -m bench.recording COMMAND...` runs a service beside a new store.

The store is one of the contestant's processes, so it runs only in that contestant's turns.
"""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from bench.load import DisqualifiedError

_FLUSH_LIMIT = 20


def check_nothing_dropped(read_metrics: Callable[[], str], share: float) -> None:
    """At a share of 1, also waits until every answer so far has been written."""
    wanted = _totals(read_metrics())["pixrelay_version_top_score_count"] if share == 1 else 0
    deadline = time.monotonic() + _FLUSH_LIMIT
    while True:
        totals = _totals(read_metrics())
        if dropped := totals["pixrelay_recording_dropped_photos_total"]:
            raise DisqualifiedError(f"it dropped {dropped:g} photos")
        if (written := totals["pixrelay_recorded_photos_total"]) >= wanted:
            return
        if time.monotonic() > deadline:
            raise DisqualifiedError(f"it recorded only {written:g} of {wanted:g} photos")
        time.sleep(0.5)


def _totals(page: str) -> Counter[str]:
    totals = Counter[str]()
    for family in text_string_to_metric_families(page):
        for sample in family.samples:
            totals[sample.name] += sample.value
    return totals


def main() -> None:
    from tests.support.seaweed import BUCKET, Seaweed

    (folder := Path("seaweed").absolute()).mkdir()
    (store := Seaweed(folder)).start()
    with ThreadPoolExecutor(8) as pool:  # its first uploads wait for it to add volumes
        list(pool.map(lambda n: store.put(f"warm-up/{n}", os.urandom(100_000)), range(64)))
    command = [*sys.argv[1:], f"--record=s3://{BUCKET}/recording"]
    os.execve(command[0], command, os.environ | store.variables)


if __name__ == "__main__":
    main()
