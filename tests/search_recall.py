"""Compares the search example's recall at 1 with transformers', on photos named WNID_class.JPEG.

    python -m tests.search_recall FOLDER [--keep VECTORS.npz] [--only-reference] [--model SPEC]

Each photo's class name is a query, which must find that photo among all of them.
"""

import argparse
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tests.support.services import ROOT, running, wait_until

SIGLIP = "google/siglip-base-patch16-224"
_MOST_DIFFERENCE = 0.01
_TIMEOUT = 3600


def class_name(photo):
    return photo.stem.partition("_")[2].replace("_", " ")


@contextmanager
def served(model):
    """A first start converts both towers."""
    with running(
        "serve", "--model", model, "--request-timeout", _TIMEOUT, wait_for=None
    ) as service:
        wait_until(lambda: service.status("/v2/health/ready") == 200, model, _TIMEOUT)
        yield service


def search(url, folder, queries):
    """What the example prints."""
    command = [sys.executable, ROOT / "examples/search/search.py", url, folder]
    lines = "".join(f"{query}\n" for query in queries)
    printed = subprocess.check_output(command, input=lines, encoding="utf-8", timeout=_TIMEOUT)
    return [*map(Path, printed.splitlines())]


def _reference(photos, keep):
    """transformers' cosines, by query and photo."""
    names = [photo.name for photo in photos]
    if keep and keep.exists() and (kept := np.load(keep))["names"].tolist() == names:
        return kept["texts"] @ kept["photos"].T
    from tests.support.towers import Reference

    library = Reference(SIGLIP)
    texts, vectors = library.texts([*map(class_name, photos)]), library.photos(photos)
    if keep:
        np.savez(keep, names=names, texts=texts, photos=vectors)
    return texts @ vectors.T


def main():
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--keep", type=Path, help="An .npz file for transformers' vectors.")
    parser.add_argument("--only-reference", action="store_true", help="Only write --keep.")
    parser.add_argument("--model", default=SIGLIP, help="Or an optimized folder of it.")
    given = parser.parse_args()
    photos = sorted(given.folder.glob("*.JPEG"))
    theirs = [photos[index] for index in _reference(photos, given.keep).argmax(1)]
    if given.only_reference:
        return
    with served(given.model) as service:
        ours = search(service.url, given.folder, map(class_name, photos))
    ours, theirs, photos = (np.array(each) for each in (ours, theirs, photos))
    recalls = (ours == photos).mean(), (theirs == photos).mean()
    print(f"Recall at 1: pixrelay {recalls[0]:.3f}, transformers {recalls[1]:.3f}")
    print(f"{(ours == theirs).sum()} of {len(photos)} queries found the same photo")
    if round(abs(recalls[0] - recalls[1]), 6) > _MOST_DIFFERENCE:
        sys.exit(f"They differ by more than {_MOST_DIFFERENCE}")


if __name__ == "__main__":
    main()
