"""A torch model that gives each image's colour back, keeps a journal, and misbehaves on demand.

A red level from 200 up is a command. The folder in PUPPET_FOLDER holds the journal and switches.
"""

import json
import os
import time
from pathlib import Path
from typing import ClassVar

import torch

from pixrelay.errors import from_http_status

FOLDER = Path(os.environ["PUPPET_FOLDER"])
HOLD, RAISE, DROP_ROW, STATUS, EXIT = range(200, 205)


class Scripted(torch.nn.Module):
    recipe: ClassVar = {"size": 8, "mode": "squash", "scale": 1, "mean": 0, "std": 1}

    def forward(self, images):
        colours = images.mean((2, 3))  # not rounded, or the rows of a trial batch would be equal
        rows = colours.round().int().tolist()
        with (FOLDER / "journal").open("a") as journal:
            journal.write(json.dumps(rows) + "\n")
        while (FOLDER / "cold").exists():
            time.sleep(0.01)
        for command, hundreds, units in rows:
            while command == HOLD and (FOLDER / "hold").exists():
                time.sleep(0.01)
            if command == RAISE:
                raise RuntimeError("no file /srv/secret/weights.bin on 10.1.2.3:9000")
            if command == DROP_ROW:
                return colours[1:]
            if command == STATUS:
                raise from_http_status(100 * hundreds + units, "as the model wished")
            if command == EXIT:
                raise SystemExit(3)
        return colours
