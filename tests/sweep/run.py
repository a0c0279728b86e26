"""`make sweep`: serves each family's model, and compares its answer with its own library's.

Arguments choose models by a part of their name.
"""

import io
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from pixrelay.process.cpus import cpu_count
from tests.support.services import ROOT, Running, wait_until
from tests.sweep import families

LEAST_SERVED = 0.9
# Of the change that a crop of 1/16 makes. Seeded weights give no other scale for a difference.
ALLOWED = 0.25


def outcome(member):
    """`openvino`, `torch`, `refused`, `absent` or `WRONG`, and a remark."""
    torch.set_num_threads(1)
    photo = Image.open(ROOT / "examples/coffee.jpg").convert("RGB")
    width, height = photo.size
    cropped = photo.crop((width // 32, height // 32, width * 31 // 32, height * 31 // 32))
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        (folder := Path(scratch, "model")).mkdir()
        try:
            flags, logits_of = families.build(*member, folder, photo)
        except ImportError as error:
            return "absent", f"its library can't build it: {str(error).strip()[:80]}"
        server = Running("serve", *flags, "--model-name", "m", "--cache-dir", Path(scratch, "c"))
        try:
            wait_until(lambda: _has_settled(server), "a start or a refusal", timeout=900)
            if server.process.poll() is not None:
                return "refused", server.log.splitlines()[-1]
            photo.save(file := io.BytesIO(), "PNG")
            reply = server.http.post("/v1/models/m:predict?top_k=100", content=file.getvalue())
            platform = server.http.get("/v2/models/m").json()["platform"]
        finally:
            server.stop()
    if reply.status_code != 200:
        return "WRONG", f"it starts, and then answers {reply.text}"
    with torch.no_grad():
        expected, nearby = (logits_of(p)[0].double() for p in (photo, cropped))
    is_normalised = expected.min() >= 0 and abs(expected.sum() - 1) < 1e-5
    expected, nearby = (
        row.log() if is_normalised else row.log_softmax(0) for row in (expected, nearby)
    )
    scores = {entry["label"]: entry["score"] for entry in reply.json()["predictions"][0]}
    got = np.log([scores.get(label, np.nan) for label in families.LABELS])
    gap = np.linalg.norm(got - expected.numpy()) / float((nearby - expected).norm())
    why = [line.partition(", as ")[2] for line in server.log.splitlines() if "not OpenVINO" in line]
    return platform if gap < ALLOWED else "WRONG", " ".join([f"{gap:.3f}", *why])


def _has_settled(server):
    return server.process.poll() is not None or "ready: http" in server.log


def main():
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    parts = sys.argv[1:] or [""]
    members = [m for m in families.members() if any(part in " ".join(m) for part in parts)]
    counts, started = Counter(), time.monotonic()
    with ProcessPoolExecutor(min(cpu_count(), 4), multiprocessing.get_context("spawn")) as pool:
        for member, job in [(member, pool.submit(outcome, member)) for member in members]:
            result, remark = ("UNBUILT", repr(job.exception())) if job.exception() else job.result()
            counts[result] += 1
            print(f"{member[0]:12} {member[1]:52} {result:8} {remark}", flush=True)
    served = counts["openvino"] + counts["torch"]
    minutes = (time.monotonic() - started) / 60
    print(f"{served} of {len(members)} served, in {minutes:.0f} minutes: {dict(counts)}")
    return counts["WRONG"] or counts["UNBUILT"] or served < LEAST_SERVED * len(members)


if __name__ == "__main__":
    sys.exit(bool(main()))
