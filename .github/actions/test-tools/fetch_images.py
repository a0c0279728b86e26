"""Downloads the public image suites of tests/README.md into the new folder that is named."""

import json
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

COMMITS = {
    "lunapaint/pngsuite": "8cd768dd0d0063195174d0d01cacbd5a7d1e5605",
    "recurser/exif-orientation-examples": "219294e144531b0c01247913cb58b6f5531b5081",
    "robert-ancell/jpegsuite": "84dbfa4d3aa997c0c559154041b0c8c81f2c0aac",
    "bigcat88/pillow_heif": "657f27d7955bbd730701e2e966e7e8751e119eb9",
}
JPEG_KINDS = ["cmyk", "cmyk_interleaved", "comments", "dnl", "grayscale", "restarts", "rgb"]
JPEG_KINDS += ["rgb_interleaved", "ycbcr", "ycbcr_2x2_1x1_1x1_interleaved", "ycbcr_2x2_2x1_1x2"]
JPEGS = ["1x1x8_grayscale", *(f"32x32x8_{kind}" for kind in JPEG_KINDS)]
HEIFS = [f"heif/{kind}__128x128.heif" for kind in ("L_8", "RGBA_8", "RGB_8", "RGB_10")]


def check_out(repository, scratch):
    folder = Path(scratch, repository)
    folder.mkdir(parents=True)
    fetch = ["fetch", "-q", "--depth=1", f"https://github.com/{repository}", COMMITS[repository]]
    for step in (["init", "-q"], fetch, ["checkout", "-q", "FETCH_HEAD"]):
        subprocess.run(["git", *step], cwd=folder, check=True)
    return folder


def copy(files, folder, prefix=""):
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copy(file, folder / f"{prefix}{file.name}")


def rgba_pixels(png):
    """The suite lists them as JSON, in 16 bits for a file of that depth and otherwise in 8."""
    width, height, depth = struct.unpack(">IIB", png.read_bytes()[16:25])
    values = np.array(json.loads((png.parent.parent / f"json/{png.stem}.json").read_text()))
    levels = np.round(values / 257) if depth == 16 else values
    return levels.astype(np.uint8).reshape(height, width, 4)


def main(output):
    with tempfile.TemporaryDirectory() as scratch:
        png, exif, jpeg, heif = (check_out(repository, scratch) for repository in COMMITS)
        valid = list(png.glob("png/[!x]*.png"))  # the others are corrupt on purpose
        copy(valid, output / "pngsuite")
        np.savez(output / "pngsuite/expected.npz", **{f.stem: rgba_pixels(f) for f in valid})
        copy(exif.glob("Landscape_[1-8].jpg"), output / "orientation")
        for mode, more in (("baseline", []), ("progressive_huffman", ["32x32x12_ycbcr"])):
            files = (jpeg / f"jpeg/{mode}/{name}.jpg" for name in JPEGS + more)
            copy(files, output / "jpegsuite", prefix=f"{mode}_")
        files = (heif / "tests/images" / name for name in [*HEIFS, "heif_other/arrow.heic"])
        copy(files, output / "heic")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
