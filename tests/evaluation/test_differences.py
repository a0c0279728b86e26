"""The intervals of paired differences hold the truth as often as they say, and so do the gates."""

import numpy as np
import pytest
from scipy.optimize import minimize_scalar

from pixrelay.cli.gates import max_drop
from pixrelay.evaluation.differences import paired_shares
from tests.evaluation import simulations


def difference(gained, lost, photos):
    same = [True] * (photos - gained - lost)
    first, second = [False] * gained + [True] * lost, [True] * gained + [False] * lost
    return paired_shares("accuracy", first + same, second + same)


@pytest.mark.parametrize(("gained", "lost", "photos"), [(0, 0, 20), (1, 7, 21), (90, 3, 300)])
def test_at_each_end_of_the_interval_the_score_test_rejects(gained, lost, photos):
    counts = np.array([gained, lost, photos - gained - lost])
    found = difference(gained, lost, photos)
    for end in (found.low, found.high):

        def shares(of_lost, end=end):
            return np.array([of_lost + end, of_lost, 1 - 2 * of_lost - end])

        likeliest = minimize_scalar(
            lambda each: -counts @ np.log(shares(each)),
            bounds=(max(0, -end), (1 - end) / 2),
            options={"xatol": 1e-10},
        )
        expected = photos * shares(likeliest.x)
        assert np.sum((counts - expected) ** 2 / expected) == pytest.approx(1.96**2, abs=1e-3)


@pytest.mark.parametrize(("gained", "lost"), simulations.RATES)
@pytest.mark.parametrize("photos", [20, 50, 100, 300, 1000])
def test_the_interval_of_accuracy_holds_the_true_difference(photos, gained, lost):
    drawn = simulations.accuracy_differences(photos, gained, lost, 4000)
    # Where most samples have no photo that differs, or one or two, no narrower interval is sound.
    most = 0.99 if photos * (gained + lost) >= 3 else 1
    assert 0.93 <= simulations.coverage(drawn, gained - lost) <= most


@pytest.mark.large
def test_the_intervals_of_map_hold_the_truth():
    held = simulations.map_coverage(simulations.detections(0.6, 0.5), 150, 300)
    assert all(0.93 <= each <= 0.99 for each in held)


@pytest.mark.parametrize(
    ("counts", "verdict", "reason"),
    [
        ((0, 0, 20), "undecided", "An equally good version needs about 390 to pass"),
        ((0, 0, 381), "above", "at most 0.01 worse"),
        ((90, 3, 300), "above", "is better"),
        ((3, 90, 300), "below", "is worse than --url, by more than 0.01"),
        ((10, 25, 2000), "undecided", "is worse than --url. Too few photos"),
        ((0, 20, 20), "below", "is worse"),
        ((0, 0, 0), "undecided", "Too few photos"),
    ],
)
def test_the_gate_tells_worse_from_unproven(counts, verdict, reason):
    gate = max_drop(0.01, difference(*counts))
    assert (gate.verdict, reason in gate.reason) == (verdict, True)


@pytest.mark.parametrize(("differing", "drop"), [(4, 0.01), (20, 0.02), (100, 0.05)])
def test_as_many_photos_as_it_asks_for_pass_an_equal_version_four_times_in_five(differing, drop):
    needed = difference(differing // 2, differing // 2, 400).photos_needed(drop)
    drawn = simulations.accuracy_differences(needed, differing / 800, differing / 800, 400)
    assert 0.75 <= np.mean([each.against(-drop) == "above" for each in drawn]) <= 0.9
