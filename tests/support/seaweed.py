"""A real S3 server, SeaweedFS, that reports to nobody."""

import json
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store

from pixrelay.process.ports import free_ports

needs_seaweed = pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS's weed")
KEY, SECRET = "test-key-id", "test-secret-never-shown"
BUCKET = "models"
_PARTS = ("s3", "master", "volume", "filer")


class Seaweed:
    def __init__(self, folder, host="127.0.0.1"):
        """Only its S3 ports are on `host`. It is stopped at the end of a `with` block."""
        ports = free_ports(2 * len(_PARTS))
        identity = {"credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [{"name": "test", **identity}]}))
        names = [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]
        self._folder = folder
        self._command = [
            *("weed", "server", "-master.telemetry=false", f"-dir={folder}", "-ip=127.0.0.1"),
            *("-s3", f"-s3.ip.bind={host}", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0"),
            *("-master.volumeSizeLimitMB=256", "-volume.max=32", "-master.electionTimeout=1s"),
            "-filer.saveToFilerLimit=1024",
            *(f"-{name}={port}" for name, port in zip(names, ports, strict=True)),
        ]
        # A tiny object that is put here skips the volume server, which saves 0.9 of 1.1 ms of CPU.
        self.filer_url = f"http://127.0.0.1:{ports[names.index('filer.port')]}/buckets/{BUCKET}"
        self.variables = {
            "AWS_ENDPOINT_URL": (endpoint := f"http://{host}:{ports[0]}"),
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }
        self.bucket = S3Store(
            BUCKET,
            config={"endpoint": endpoint, "access_key_id": KEY, "secret_access_key": SECRET},
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                self._command, cwd=self._folder, stdout=log, stderr=log
            )
        deadline = time.monotonic() + 90
        while True:
            try:
                return self.bucket.put(".ready", bytes(4096))  # this makes the bucket too
            except (BaseError, OSError):
                if self._process.poll() is not None or time.monotonic() > deadline:
                    self.stop()
                    pytest.fail((self._folder / "log").read_text())
                time.sleep(0.2)

    @property
    def pid(self):
        return self._process.pid

    def stop(self):
        self._process.kill()
        self._process.wait()

    def put(self, key, content):
        """SeaweedFS may refuse some uploads while it adds a volume."""
        for pause in (0.1, 1, 5):
            with suppress(BaseError):
                return self.bucket.put(key, content)
            time.sleep(pause)
        return self.bucket.put(key, content)

    def upload(self, folder, prefix):
        for file in filter(Path.is_file, folder.rglob("*")):
            self.bucket.put(f"{prefix}/{file.relative_to(folder)}", file)
