"""Steady load from inside the cluster, where requests take the path that real ones do."""

import json
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import yaml

from e2e.cluster import INDEX, LABEL, MODEL, PHOTO, TIMEOUT, top, wait_for

ANSWERS = {MODEL: (LABEL, INDEX), "colour": ("red", 0)}
POD = """
metadata: {name: caller}
spec:
  terminationGracePeriodSeconds: 0
  securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: caller
      image: pixrelay-transformer:e2e
      imagePullPolicy: IfNotPresent
      command: [sleep, "3600"]
      resources: {requests: {cpu: 50m}}
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumeMounts: [{name: caller, mountPath: /caller}]
  volumes: [{name: caller, configMap: {name: caller}}]
"""


class Reply(NamedTuple):
    status: int  # 0 when the connection failed
    body: str
    seconds: float
    version: str | None
    model: str

    @property
    def answer(self):
        return top(json.loads(self.body))

    @property
    def right(self):
        return self.status == 200 and self.answer == ANSWERS[self.model]


def start_caller(namespace):
    script = Path(__file__).with_name("caller.py")
    files = (f"--from-file={script}", f"--from-file=photo.jpg={PHOTO}")
    namespace.kubectl("create", "configmap", "caller", *files)
    namespace.core.create_namespaced_pod(namespace.name, yaml.safe_load(POD))
    namespace.kubectl("wait", "pod/caller", "--for=condition=Ready", f"--timeout={TIMEOUT}s")


@contextmanager
def load(release, model=MODEL, key=""):
    """Yield a list that grows by a Reply for each request."""
    caller = ("python", "/caller/caller.py", release.resource("transformer"), model, key)
    command = (*release.namespace.kubectl_command, "exec", "-i", "caller", "--", *caller)
    replies = []

    def read(lines):
        for line in lines:
            replies.append(Reply(*json.loads(line), model))

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        reader = threading.Thread(target=read, args=(process.stdout,))
        reader.start()
        try:
            wait_for("the first replies", lambda: len(replies) >= 20, 60)
            yield replies
            assert process.poll() is None, "the load ended before the test did"
        finally:
            process.stdin.close()
            reader.join()


@contextmanager
def no_failure(release, record_property, **options):
    """Of at least 500 requests, which begin before the block and end after it."""
    with load(release, **options) as replies:
        yield
        enough = max(500, len(replies) + 20)
        wait_for("enough requests", lambda: len(replies) >= enough)
    assert [reply for reply in replies if not reply.right] == []
    record_property("failed", f"0 of {len(replies)}")
