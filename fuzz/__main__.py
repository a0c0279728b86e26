"""`python -m fuzz FOLDER [libFuzzer's options]`. The corpus and any finding are kept in FOLDER.

With a finding's file in place of the folder, runs that input again.
"""

import logging
import sys
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["pixrelay", "python_multipart"]):
    import python_multipart  # noqa: F401

    from fuzz import seeds, targets

# An input has at most 4 KiB, so these are a hang and a blow-up.
LIMITS = ["-max_len=4096", "-timeout=30", "-rss_limit_mb=1024", "-print_final_stats=1"]


def prepared(folder):
    corpus, words = folder / "corpus", folder / "words"
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds.seeds()):
        (corpus / f"seed-{index}").write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in seeds.WORDS)
    words.write_text("".join(f'"{word}"\n' for word in escaped))
    return [str(corpus), f"-dict={words}", f"-artifact_prefix={folder}/"]


if len(sys.argv) < 2:
    sys.exit(__doc__)
logging.disable()
warnings.simplefilter("error")  # numpy warns where it changes a value
place = Path(sys.argv[1])
inputs = [str(place)] if place.is_file() else prepared(place)
atheris.Setup([sys.argv[0], *inputs, *LIMITS, "-len_control=10", *sys.argv[2:]], targets.check)
atheris.Fuzz()
