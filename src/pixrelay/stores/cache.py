"""The cache on disk."""

from contextlib import ExitStack


class Holder(ExitStack):
    """Keeps entries from being deleted until it is closed. A child process gets an empty one."""

    def __reduce__(self) -> tuple[type["Holder"], tuple[()]]:
        return Holder, ()
