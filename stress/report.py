"""Figures, their bounds, and the memory of a service."""

import re
from pathlib import Path


class Report:
    def __init__(self):
        self.misses = 0

    def check(self, what, figure, bound, holds):
        self.misses += not holds
        print(f"  {'ok  ' if holds else 'MISS'} {what}: {figure}  [{bound}]", flush=True)


def mib(service, field="VmRSS"):
    status = Path(f"/proc/{service.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1024


def peak_mib(service):
    """The kernel's own high-water mark, which misses no spike."""
    return mib(service, "VmHWM")


def reset_peak(service):
    Path(f"/proc/{service.process.pid}/clear_refs").write_text("5")
