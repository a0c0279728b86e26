"""The limit on open files."""

import resource
from contextlib import suppress


def allow_all() -> None:
    """Each loaded model keeps its files open, and many shells allow a process only 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS states no hard limit, and still has one
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
