"""One address before several servers. Like a ClusterIP, it chooses once for each connection."""

import socket
import threading
from contextlib import suppress
from itertools import count


class Balancer:
    def __init__(self, *ports):
        self.ports = list(ports)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.host = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._open = set()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self._listener.close()
        self.cut()

    def cut(self):
        """Drop every connection."""
        for each in list(self._open):
            _hang_up(each)

    def _accept(self):
        with suppress(OSError):
            for turn in count():
                caller, _ = self._listener.accept()
                port = self.ports[turn % len(self.ports)]
                threading.Thread(target=self._join, args=(caller, port), daemon=True).start()

    def _join(self, caller, port):
        with caller, suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
            self._open.add(caller)
            back = threading.Thread(target=_copy, args=(server, caller), daemon=True)
            back.start()
            _copy(caller, server)
            back.join()
            self._open.discard(caller)


def _copy(source, sink):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 20):
            sink.sendall(data)
    _hang_up(sink)


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
