import shutil
from xml.etree import ElementTree

import pytest

from bench.contestants import CONTESTANTS
from bench.load import DisqualifiedError
from bench.report import PAGE, PICTURE, README, targets_table, workload_tables, write_docs
from bench.results import Duel, Results, Round, Start
from bench.run import lineups_for
from bench.server import check_answer
from bench.targets import TARGETS, duellists
from bench.venvs import ROOT

SETUP = {"Release": "9.9", "Processor": "Zen"}


def rounds(contestant, *rates):
    return [Round("resnet18", contestant, {"rate": rate, "rss_mib": 600}) for rate in rates]


def duel(workload, error=None, **rates):
    return Duel(workload, "9.9 on Zen", {k.replace("_", "-"): v for k, v in rates.items()}, error)


def row(results, name):
    return targets_table(results, [TARGETS[name]]).splitlines()[2]


@pytest.fixture
def results():
    measured = [
        *rounds("pixrelay", 40, 90, 39),
        *rounds("pixrelay-folder", 40),
        *rounds("mosec", 25),
        *rounds("kserve-grpc", 24),
        *rounds("bentoml", 20),
        *rounds("tuned", 38),
        *rounds("pixrelay-int8", 90),
    ]
    seconds = {"pixrelay-folder": 1.6, "mosec": 8, "kserve-grpc": 5, "bentoml": 9, "tuned": 1}
    starts = [Start("resnet18", name, value) for name, value in seconds.items()]
    duels = [
        duel("resnet18", pixrelay=[40, 44], mosec=[25, 25], kserve_grpc=[32, 28], tuned=[50, 50])
    ]
    return Results(SETUP, ["A note."], measured, starts, duels)


@pytest.fixture
def root(tmp_path):
    for page in (README, PAGE):
        (tmp_path / page).parent.mkdir()
        shutil.copy(ROOT / page, tmp_path / page)
    return tmp_path


def test_medians_are_held_against_the_best_peer_as_normally_set_up(results):
    assert "gRPC hop | at most 0.3x | 0.32x (1.60 against 5.0) | **missed** |" in row(
        results, "start"
    )
    assert "| under 350 MiB | 600 MiB | **missed** |  | 9.9 on Zen |" in row(results, "memory")
    assert "| at least 0.85x |  | not measured |" in row(results, "resnet18-int8")


def test_a_duel_decides_and_may_show_another_peer_to_be_the_best(results):
    entrants = ["pixrelay", "bentoml", "kserve-grpc", "mosec", "tuned"]
    assert duellists(TARGETS["resnet18"], entrants, results) == ["pixrelay", "mosec", "kserve-grpc"]
    assert row(results, "resnet18").endswith(
        "| KServe pair, gRPC hop | at least 1.5x | 1.40x (42.0 against 30.0) | **missed** "
        "| 1.25 to 1.57 | 9.9 on Zen |"
    )


def test_a_target_goes_by_the_latest_duel_that_had_both_its_sides(results):
    results.duels += [
        duel("resnet18", "litserve did not start", pixrelay=[60], mosec=[30]),
        duel("resnet18", pixrelay_int8=[90], tuned_int8=[100]),
        duel("resnet18", "HTTP 500 under load"),
    ]
    assert "| 2.00x (60.0 against 30.0) | met, with some disqualified |" in row(results, "resnet18")


def test_less_cpu_time_is_better():
    results = Results(SETUP, duels=[duel("crowd", pair=[2500], released_pair=[1000])])
    assert "| at most 0.5x | 0.40x (0.40 against 1.00) | met |" in row(results, "predictor-cpu")


def test_a_disqualified_peer_shows_in_the_tables_and_in_the_verdict(results):
    results.rounds.append(Round("resnet18", "litserve", error="HTTP 500 under load"))
    assert "| LitServe | disqualified |" in workload_tables(results)
    assert "in 1 of 1 rounds: HTTP 500 under load" in workload_tables(results)
    assert "with some disqualified" in row(results, "resnet18")


def test_saved_results_rewrite_only_the_marked_places(results, root):
    method = (root / README).read_text().partition("## Method")[2]
    results.save(root / "results.json")
    write_docs(Results.load(root / "results.json"), root)
    first = (root / README).read_text()
    write_docs(results, root)
    assert (root / README).read_text() == first
    assert (
        "Measured with 9.9 on Zen." in first and "| **pixrelay** | 40.0 | 39.0 to 90.0 |" in first
    )
    assert method and first.endswith(method)


def test_duels_alone_replace_their_own_rows_and_draw_the_headline(root):
    write_docs(Results(SETUP), root)  # Some goals depend on this machine's processor.
    before = (root / README).read_text().splitlines()
    resnet = duel("resnet50", pixrelay_int8=[60], tuned_int8=[50], litserve=[9], kserve_alone=[10])
    detr = duel("detr", pixrelay_optimized=[5], tuned_optimized=[5], litserve=[0.5])
    write_docs(Results(SETUP, duels=[resnet]), root)
    assert not (root / PICTURE).exists()
    write_docs(Results(SETUP, duels=[detr]), root)
    after = (root / README).read_text().splitlines()
    changed = {new.split("`")[1] for old, new in zip(before, after, strict=True) if old != new}
    assert changed == {"resnet50-int8", "resnet50-tuned", "detr-optimized", "detr-tuned"}
    page = (root / PAGE).read_text()
    assert "| ResNet-50, INT8 | Best peer | 60.0 against 10.0 | 6.00x | 9.9 on Zen |" in page
    assert "| DETR, optimized | Tuned server | 5.0 against 5.0 | 1.00x | 9.9 on Zen |" in page
    write_docs(Results(SETUP, duels=[resnet, detr]), root)
    labels = [*ElementTree.parse(root / PICTURE).getroot().itertext()]
    assert [labels.count(f"{peer}, FP32") for peer in ("KServe predictor alone", "LitServe")] == [
        1,
        1,
    ]


def test_every_target_has_both_its_sides_and_no_bystander():
    for target in TARGETS.values():
        if target.rivals is not None:
            ((workload, lineup),) = lineups_for([target], [*CONTESTANTS.values()]).items()
            rivals = {each.name for each in lineup} - {target.ours}
            assert (workload.name, len(lineup)) == (target.workload, len(rivals) + 1)
            assert rivals == {*target.rivals} or {CONTESTANTS[n].kind for n in rivals} == {"peer"}


@pytest.mark.parametrize(("found", "expected"), [(1, 2), ([1, 1], [1, 0]), ([float("nan")], [1])])
def test_a_wrong_class_or_vector_disqualifies(found, expected):
    check_answer(expected, expected)
    with pytest.raises(DisqualifiedError):
        check_answer(found, expected)
