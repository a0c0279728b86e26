"""Prints the photo that best matches each line of input. Usage: search.py URL FOLDER < QUERIES"""

import sys
from pathlib import Path

import numpy as np

import pixrelay

SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".heic"}
client, index = pixrelay.Client(sys.argv[1]), {}
for photo in sorted(p for p in Path(sys.argv[2]).rglob("[!.]*") if p.suffix.lower() in SUFFIXES):
    try:
        index[photo] = np.array(client.predict(photo))
    except (pixrelay.BadInputError, pixrelay.LimitError) as error:
        print(f"Skipped {photo}: {error}", file=sys.stderr)
for query in sys.stdin:
    vector = np.array(client.embed_text(query.strip()))
    print(max(index, key=lambda photo: index[photo] @ vector), flush=True)
