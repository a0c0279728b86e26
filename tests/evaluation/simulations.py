"""Draws photos for two simulated versions, and counts how often an interval holds the truth.

`python -m tests.evaluation.simulations` prints the figures of tests/README.md.
"""

from functools import cache

import numpy as np

from pixrelay.evaluation.average_precision import MeanAveragePrecision, match
from pixrelay.evaluation.differences import paired_shares

# The shares of photos that only the second version gets right, and that only the first does.
RATES = ((0.35, 0.04), (0.1, 0.1), (0.03, 0.08), (0.01, 0.02))
# A detector's noise, in the second version as a multiple of the first's, and how much of it they
# share: another build, a retrained model, and a better one.
DETECTORS = ((1.05, 0.98), (1.0, 0.5), (0.6, 0.5))
CATEGORIES = np.array([0.4, 0.25, 0.15, 0.12, 0.08])  # how common each is


def accuracy_differences(photos, gained, lost, trials):
    random = np.random.default_rng([photos, 0])

    @cache
    def difference(up, down, same):
        first = [False] * up + [True] * (down + same)
        return paired_shares("", first, [True] * up + [False] * down + [True] * same)

    draws = random.multinomial(photos, [gained, lost, 1 - gained - lost], trials)
    return [difference(*each) for each in draws.tolist()]


@cache
def detections(noise, shared, photos=10_000):
    """Each version's matches in a population of photos, of which some are hard throughout."""
    random, versions = np.random.default_rng(0), ([], [])
    for _ in range(photos):
        count, hardness = min(random.geometric(0.35), 12), random.lognormal(0, 0.5)
        true = random.choice(len(CATEGORIES), count, p=CATEGORIES)
        found = np.concatenate([true, random.choice(len(CATEGORIES), 4)])  # with four false boxes
        one, own = random.normal(size=(2, 2, len(found)))
        other = noise * (shared * one + np.sqrt(1 - shared**2) * own)
        for matches, (place, doubt) in zip(versions, (one, other), strict=True):
            scores = 2.5 * (np.arange(len(found)) < count) + hardness * doubt
            overlaps = np.eye(len(found), count) * (1 - 0.2 * hardness * abs(place))[:, None]
            best = np.argsort(-scores)
            matches.append(match(found[best], scores[best], true, overlaps[best], [False] * count))
    return versions


def measured(versions, drawn):
    first, second = (
        MeanAveragePrecision([each[n] for n in drawn], len(CATEGORIES)) for each in versions
    )
    return first.measurements("mAP", "", second)[0]


def map_coverage(versions, photos, trials):
    """Of the difference, and of the second version's own mAP."""
    random, population = np.random.default_rng([photos, 0]), len(versions[0])
    truth = measured(versions, range(population))
    drawn = [measured(versions, random.choice(population, photos)) for _ in range(trials)]
    return (
        coverage([each.difference for each in drawn], truth.difference.value),
        coverage([each.figures[1] for each in drawn], truth.figures[1].value),
    )


def coverage(figures, truth):
    return float(np.mean([each.low <= truth <= each.high for each in figures]))


if __name__ == "__main__":
    for gained, lost in RATES:
        sizes = (20, 50, 100, 300, 1000, 5000)
        held = [coverage(accuracy_differences(n, gained, lost, 4000), gained - lost) for n in sizes]
        print(f"accuracy, {gained} gained and {lost} lost:", dict(zip(sizes, held, strict=True)))
    for detector in DETECTORS:
        held = {n: map_coverage(detections(*detector), n, 300) for n in (50, 150, 500)}
        print(f"mAP (the difference, one version), {detector}:", held)
