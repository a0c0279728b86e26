"""Indexes a folder of photos, and prints the one that best matches each line of its input."""

import sys
from pathlib import Path

import numpy as np

import pixrelay

SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".heic"}

client = pixrelay.Client(sys.argv[1])
photos = sorted(path for path in Path(sys.argv[2]).rglob("*") if path.suffix.lower() in SUFFIXES)
index = np.array(client.predict(photos))
for query in sys.stdin:
    cosines = index @ client.embed_text(query.strip())
    print(photos[cosines.argmax()], flush=True)
