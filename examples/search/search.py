"""Indexes a folder of photos, and prints the one that best matches each line of its input."""

import sys
from pathlib import Path

import numpy as np

import pixrelay

if len(sys.argv) != 3:
    sys.exit("usage: search.py URL FOLDER < QUERIES")
client, files, index = pixrelay.Client(sys.argv[1]), sorted(Path(sys.argv[2]).rglob("[!.]*")), {}
for photo in (f for f in files if f.suffix.lower() in {".jpg", ".jpeg", ".png", ".webp", ".heic"}):
    try:
        index[photo] = np.array(client.predict(photo))
    except (pixrelay.BadInputError, pixrelay.LimitError) as error:
        print(f"Skipped {photo}: {error}", file=sys.stderr)
for query in map(client.embed_text, map(str.strip, sys.stdin)):
    print(max(index, key=lambda photo: index[photo] @ query), flush=True)
