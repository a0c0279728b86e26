import shutil
from xml.etree import ElementTree

import pytest

from bench.contestants import CONTESTANTS, HAS_VNNI
from bench.report import targets_table, workload_tables, write_docs
from bench.results import Duel, Results, Round, Start
from bench.targets import TARGETS, duellists
from bench.venvs import ROOT


def rounds(contestant, *rates):
    return [Round("resnet18", contestant, {"rate": rate, "rss_mib": 600}) for rate in rates]


@pytest.fixture
def results():
    measured = [
        *rounds("pixrelay", 40, 90, 39),
        *rounds("pixrelay-folder", 40),
        *rounds("mosec", 25),
        *rounds("kserve-grpc", 24),
        *rounds("tuned", 38),
        *rounds("tuned-batches", 41),
        *rounds("pixrelay-uint8", 50),
        *rounds("pixrelay-int8", 90),
    ]
    seconds = {"pixrelay-folder": 1.6, "mosec": 8, "kserve-grpc": 5}
    starts = [Start("resnet18", name, value) for name, value in seconds.items()]
    return Results({"Cores": "2"}, ["A note."], measured, starts)


def test_medians_are_held_against_the_best_peer_as_normally_set_up(results):
    assert {
        "| ResNet-18 | best peer: Mosec | at least 1.5x | 1.60x | met |",
        "| ResNet-18, FP32 | Tuned server, batches | at least 1.25x | 1.22x | **missed** |",
        "| Start from an optimized folder | best peer: KServe pair, gRPC hop | at most 0.3x"
        " | 0.32x | **missed** |",
        "| Memory from an INT8 folder |  | under 350 MiB | 600 MiB | **missed** |",
        "| ResNet-18, INT8 |  | at least 1.15x |  | not measured |",
    } <= {line.removesuffix("  |  |") for line in targets_table(results).splitlines()}


def test_a_duel_decides_and_may_show_another_peer_to_be_the_best(results):
    assert duellists(TARGETS[0], results) == ["pixrelay", "mosec", "kserve-grpc"]
    rates = {"pixrelay": [40, 44], "mosec": [25, 25], "kserve-grpc": [32, 28]}
    results.duels.append(Duel("ResNet-18", rates))
    assert (
        "| ResNet-18 | best peer: KServe pair, gRPC hop | at least 1.5x | 1.40x | **missed** "
        "| 1.25 to 1.57 | 1.60x |"
    ) in targets_table(results)


def test_a_disqualified_peer_shows_in_the_tables_and_in_the_verdict(results):
    results.rounds.append(Round("resnet18", "litserve", error="HTTP 500 under load"))
    assert "| LitServe | disqualified |" in workload_tables(results)
    assert "in 1 of 1 rounds: HTTP 500 under load" in workload_tables(results)
    assert "| 1.60x | met, with rounds disqualified |" in targets_table(results)


def test_saved_results_rewrite_only_the_marked_places_of_the_page(results, tmp_path):
    page = tmp_path / "performance.md"
    shutil.copy(ROOT / "docs" / "performance.md", page)
    method = page.read_text().partition("## Method")[2]
    results.save(tmp_path / "results.json")
    write_docs(Results.load(tmp_path / "results.json"), page)
    first = page.read_text()
    write_docs(results, page)
    assert page.read_text() == first
    assert "| **pixrelay** | 40.0 | 39.0 to 90.0 |" in first
    assert method and first.endswith(method)
    assert "Mosec" in ElementTree.parse(tmp_path / "performance.svg").getroot().itertext()


def test_every_target_compares_contestants_that_run_its_workload():
    for target in TARGETS:
        if "VNNI" in target.title and not HAS_VNNI:
            continue
        for name in (target.ours, *(target.rivals or ())):
            assert target.workload in CONTESTANTS[name].workloads
