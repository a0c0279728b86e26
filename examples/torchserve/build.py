"""Makes colours.mar and thumbnail.mar in a folder, with torch-model-archiver."""

import json
import subprocess
import sys
from pathlib import Path

import torch

HERE = Path(__file__).parent
HUES = {
    "red": (2, -1, -1),
    "yellow": (1, 1, -2),
    "green": (-1, 2, -1),
    "cyan": (-2, 1, 1),
    "blue": (-1, -1, 2),
    "magenta": (1, -2, 1),
}


def archive(folder, name, *options):
    archiver = Path(sys.executable).with_name("torch-model-archiver")
    common = [f"--model-name={name}", "--version=1.0", f"--export-path={folder}", "--force"]
    subprocess.run([archiver, *common, *options], check=True)


def build(folder):
    folder.mkdir(parents=True, exist_ok=True)
    torch.save({"scores.weight": torch.tensor([*HUES.values()]).float()}, folder / "colours.pth")
    (folder / "index_to_name.json").write_text(json.dumps(dict(enumerate(HUES))))
    archive(
        folder,
        "colours",
        "--handler=image_classifier",
        f"--model-file={HERE / 'model.py'}",
        f"--serialized-file={folder / 'colours.pth'}",
        f"--extra-files={folder / 'index_to_name.json'}",
    )
    archive(
        folder,
        "thumbnail",
        f"--handler={HERE / 'thumbnail.py'}",
        f"--config-file={HERE / 'thumbnail.yaml'}",
    )


if __name__ == "__main__":
    build(Path(sys.argv[1]))
