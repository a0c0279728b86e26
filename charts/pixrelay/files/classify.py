"""Run by `helm test`: send a photo to each model of the release, and check the answer."""

import base64
import json
import os
import sys
import urllib.error
import urllib.request


def call(path: str, body: bytes | None = None) -> bytes:
    key = os.environ.get("PIXRELAY_API_KEY")
    headers = {"X-API-Key": key.strip()} if key else {}
    request = urllib.request.Request(os.environ["URL"] + path, body, headers)
    try:
        with urllib.request.urlopen(request, timeout=60) as reply:
            return bytes(reply.read())
    except urllib.error.HTTPError as error:
        sys.exit(f"{path} answered {error.code}: {error.read().decode()}")


expected = os.environ["EXPECTED_LABEL"]
for model in json.loads(call("/v1/models"))["models"] or sys.exit("no model is served"):
    answer = call(f"/v1/models/{model}:predict", base64.b64decode(os.environ["PHOTO"]))
    print(model, answer[:500].decode(errors="replace"))
    if expected and (label := json.loads(answer)["predictions"][0][0]["label"]) != expected:
        sys.exit(f"expected {expected!r}, but the top label is {label!r}")
