"""Indexes a folder of photos, and prints the one that best matches each line of its input."""

import sys
from pathlib import Path

import numpy as np

import pixrelay

SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".heic"}

if len(sys.argv) != 3:
    sys.exit("usage: search.py URL FOLDER < QUERIES")
client = pixrelay.Client(sys.argv[1])
photos = sorted(p for p in Path(sys.argv[2]).rglob("[!.]*") if p.suffix.lower() in SUFFIXES)
index = np.array(client.predict(photos))
for query in sys.stdin:
    cosines = index @ client.embed_text(query.strip())
    print(photos[cosines.argmax()], flush=True)
