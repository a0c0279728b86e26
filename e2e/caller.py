"""Runs in a pod: posts a photo without pause until stdin closes, and prints a line for each reply.

Connections are kept alive and nothing is retried, so that every failure shows.
"""

import http.client
import json
import select
import sys
import threading
import time
from pathlib import Path

CONNECTIONS = 4
LONGEST_RUN = 600

host, model, key = sys.argv[1:]
photo = Path("/caller/photo.jpg").read_bytes()
headers = {"X-API-Key": key} if key else {}
stopping, printing = threading.Event(), threading.Lock()


def call():
    connection = http.client.HTTPConnection(host, 8080, timeout=20)
    while not stopping.is_set():
        start = time.monotonic()
        try:
            connection.request("POST", f"/v1/models/{model}:predict?top_k=1", photo, headers)
            reply = connection.getresponse()
            status, body = reply.status, reply.read().decode()
            version = reply.getheader("x-model-version")
        except (OSError, http.client.HTTPException) as error:
            status, body, version = 0, repr(error), None
            connection.close()
        with printing:
            print(json.dumps([status, body, time.monotonic() - start, version]), flush=True)
        if status != 200:
            stopping.wait(0.1)


for _ in range(CONNECTIONS):
    threading.Thread(target=call).start()
select.select([sys.stdin], [], [], LONGEST_RUN)
stopping.set()
