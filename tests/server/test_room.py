"""A repository that holds more than fits: the rest is refused, and what serves is unharmed."""

import os
import shutil

from tests.support.ballast import write_heavy
from tests.support.calls import metric, send
from tests.support.services import peak_mib, running
from tests.support.theatre import pictures

LIMIT, MODELS = 700, 30


def test_thirty_models_and_a_version_of_400_mb_stay_under_the_limit(tmp_path):
    model, repository = write_heavy(tmp_path / "model", 20), tmp_path / "repository"
    for number in range(MODELS):
        shutil.copytree(model, repository / f"m{number}" / "1", copy_function=os.link)
    shutil.copytree(model, large := repository / "large" / "1")
    os.truncate(large / "model.bin", 400_000_000)  # it is refused by its size, and never read
    flags = "--memory-limit", f"{LIMIT}Mi", "--exit-on-error", "false"
    with running("predictor", "--model-repository", repository, *flags) as predictor:
        green = pictures([[0, 255, 0]])
        replies = [send(predictor, "v1", f"m{number}", green) for number in range(MODELS)]
        labels = [reply.rows[0][0]["label"] for reply in replies if reply.status == 200]
        assert labels == ["green"] * len(labels)
        assert 8 <= len(labels) < MODELS
        assert metric(predictor, "model_refusals_total") >= MODELS + 1 - len(labels)
        assert "can't load large: it needs about 414.5 MiB of memory" in predictor.log
        assert peak_mib(predictor) < LIMIT
