"""The reload policy as a table. A revision is written as its version, with a ' for newer files."""

import pytest

from pixrelay_predictor.registry.policy import (
    HOOK,
    LABELS,
    OWN_RECIPE,
    PARTS,
    Capabilities,
    Examine,
    Faults,
    Load,
    Loaded,
    Plan,
    Precedent,
    Rest,
    Revision,
    Serve,
    Unload,
    Wanted,
    next_step,
)
from pixrelay_predictor.storage.pbtxt import VersionPolicy


def revisions(text):
    return [Revision(word.rstrip("'"), word) for word in text.split()]


def by_version(text):
    return {revision.version: revision for revision in revisions(text)}


def shares(traffic):
    return {str(version): share for version, share in traffic.items()}


def follow(
    listed,
    traffic=None,
    *,
    serving="",
    serving_traffic=None,
    evicted=False,
    broken="",
    stuck="",
    slow="",
    unlabelled="",
    filled_in="",
    embedder=False,
    **about,
):
    """Takes every step, and tells them. A load that is `stuck` or `slow` never ends."""
    wanted = Wanted(by_version(listed), shares(traffic or {}), **about)

    def capabilities_of(revision):
        lacks = {LABELS: unlabelled, OWN_RECIPE: filled_in}
        return Capabilities(
            frozenset(p for p in PARTS if revision not in revisions(lacks.get(p, ""))), embedder
        )

    old, told, failed = by_version(serving), [], set()
    plan = Plan(old, shares(serving_traffic or {max(old): 100})) if old else None
    ready, capabilities = (
        {*(() if evicted else old.values())},
        {r: capabilities_of(r) for r in old.values()},
    )
    while True:
        assert len(told) < 20, told
        match next_step(wanted, Loaded(plan, ready, capabilities), Faults(failed, revisions(slow))):
            case Load(revision) if revision in revisions(f"{stuck} {slow}"):
                return ", ".join([*told, f"load {revision.stamp}..."])
            case Load(revision) if revision in revisions(broken):
                failed.add(revision)
                told.append(f"fail {revision.stamp}")
            case Load(revision):
                ready.add(revision)
                capabilities[revision] = capabilities_of(revision)
                told.append(f"load {revision.stamp}")
            case Examine(revision):
                capabilities[revision] = (
                    None if revision in revisions(broken) else capabilities_of(revision)
                )
                told.append(f"examine {revision.stamp}")
            case Serve(plan):
                assert {*plan.revisions.values()} <= ready
                each = (f"{r.stamp}:{plan.traffic.get(v, 0)}" for v, r in plan.revisions.items())
                told.append(f"serve {' '.join(sorted(each))}")
            case Unload(revision):
                ready.remove(revision)
                told.append(f"unload {revision.stamp}")
            case Rest(held_back, refusal, is_waiting):
                told += [f"hold {version}" for version in held_back]
                return ", ".join(told + ["refuse"] * bool(refusal) + ["wait"] * is_waiting)


def case(listed, traffic=None, *, steps, **state):
    return pytest.param(listed, traffic, state, steps, id=f"{listed}|{traffic}|{state}")


ALL, LATEST_TWO = VersionPolicy(None), VersionPolicy(2)
CANARY = {"serving": "1 2", "serving_traffic": {1: 90, 2: 10}}
STATES_LABELS = Precedent("1", frozenset({LABELS}))
CASES = [
    # What is loaded.
    case("1 2 10", steps="load 10, serve 10:100"),
    case("1 2 3", {1: 9, 2: 1}, steps="load 1, load 2, load 3, serve 1:9 2:1 3:0"),
    case("1 2", policy=ALL, steps="load 2, load 1, serve 1:0 2:100"),
    case("1 2 3", policy=LATEST_TWO, broken="2", steps="load 3, fail 2, load 1, serve 1:0 3:100"),
    case("1 2", policy=VersionPolicy(0, ("1",)), steps="load 1, serve 1:100"),
    case("1 2", serving="1", steps="load 2, serve 2:100, unload 1"),
    case("1'", serving="1", steps="load 1', serve 1':100, unload 1"),
    case("1 2", {1: 50, 2: 50}, **CANARY, steps="serve 1:50 2:50"),
    case("1 2", {1: 90, 2: 10}, **CANARY, steps=""),
    case("1 2 3", {1: 100}, **CANARY, broken="3", steps="serve 1:100 2:0, fail 3"),
    case("1 2 3", {1: 100}, **CANARY, steps="serve 1:100 2:0, load 3, serve 1:100 3:0, unload 2"),
    # A new predictor.
    case("", steps="refuse"),
    case("1", broken="1", steps="fail 1, refuse"),
    case("9 10 11", broken="11", steps="fail 11, load 10, serve 10:100"),
    case("1 2", {1: 99, 2: 1}, broken="1", steps="fail 1, refuse"),
    case("1 2", {1: 50, 2: 50}, broken="2", steps="load 1, fail 2, unload 1, refuse"),
    case("2", {1: 99, 2: 1}, steps="refuse"),
    case(
        "1 2 3",
        {1: 20, 2: 60, 3: 10, 4: 10},
        broken="1",
        steps="load 2, fail 1, load 3, serve 2:90 3:10, refuse",
    ),
    case("1 2", slow="2", steps="load 2..."),
    case("1", changing={"1"}, steps="wait"),
    # A running one.
    case("1 2", serving="1", broken="2", steps="fail 2"),
    case("1'", serving="1", broken="1'", steps="fail 1'"),
    case("1 2", serving="1", changing={"2"}, steps=""),
    case("1", serving="2", changing={"2"}, steps=""),
    case("", serving="1", steps="refuse"),
    case("1", serving="2", broken="1", steps="fail 1, refuse"),
    case("1 2 3", {1: 90, 3: 10}, **CANARY, broken="3", steps="fail 3, refuse"),
    case("0 1 2", {0: 50, 7: 50}, **CANARY, steps="refuse"),
    case("1", {1: 90, 2: 10}, **CANARY, steps="refuse"),
    case("1 2", {1: 90, 2: 10}, serving="1", slow="2", steps="wait"),
    case("1 2'", {1: 10, 2: 90}, **CANARY, stuck="2'", steps="load 2'..."),
    # Rollbacks.
    case("1", serving="2", steps="load 1, serve 1:100, unload 2"),
    case("1 2", {1: 100}, serving="2", steps="load 1, serve 1:100 2:0"),
    case("1 2 3", {1: 100}, **CANARY, stuck="3", steps="serve 1:100 2:0, load 3..."),
    case(
        "1 2 3",
        {1: 90, 3: 10},
        serving="2",
        stuck="3",
        steps="load 1, serve 1:100 2:0, load 3...",
    ),
    case("1 3", serving="2", slow="3", steps="load 1, serve 1:100, unload 2"),
    case("0 1", serving="2", slow="1", steps="load 1..."),
    case("0 1", serving="2", unlabelled="0 1 2", steps="load 1, serve 1:100, unload 2"),
    # A version that lacks what the one before it has.
    case("1 2", serving="1", unlabelled="2", steps="load 2, unload 2, hold 2"),
    case("1 2", serving="1", filled_in="2", steps="load 2, unload 2, hold 2"),
    case("1'", serving="1", unlabelled="1'", steps="load 1', unload 1', hold 1"),
    case("2", serving="1", unlabelled="2", steps="load 2, unload 2, hold 2, refuse"),
    case("1 2", {1: 9, 2: 1}, serving="1", unlabelled="2", steps="load 2, serve 1:9 2:1"),
    case("1 2", **CANARY, unlabelled="2", steps="serve 1:100, unload 2, hold 2"),
    case("1 2", serving="1", unlabelled="1 2", steps="load 2, serve 2:100, unload 1"),
    case("1 2", unlabelled="2", steps="load 2, examine 1, unload 2, load 1, serve 1:100, hold 2"),
    case("1 2 3", unlabelled="1 2 3", steps="load 3, examine 2, serve 3:100"),
    case("1 2", unlabelled="2", broken="1", steps="load 2, examine 1, serve 2:100"),
    case("1 2", {2: 1}, unlabelled="2", steps="load 2, serve 2:1"),
    case(
        "1 2 3 4", unlabelled="4", broken="2 3", steps="load 4, examine 3, examine 2, serve 4:100"
    ),
    case(
        "1 2 3",
        unlabelled="2 3",
        precedents=dict.fromkeys("23", STATES_LABELS),
        steps="load 3, unload 3, load 2, unload 2, load 1, serve 1:100, hold 3, hold 2",
    ),
    # `traffic` no longer names it, so the predictor does as a new one would.
    case(
        "1 2",
        serving="2",
        unlabelled="2",
        precedents={"2": STATES_LABELS},
        steps="load 1, serve 1:100, unload 2, hold 2",
    ),
    case(
        "1 2",
        serving="1 2",
        unlabelled="2",
        steps="serve 1:100, unload 2, hold 2",
    ),
    # Version 1 turns out not to have what its config states.
    case(
        "1 2",
        precedents={"2": Precedent("1", frozenset({HOOK}))},
        steps="load 2, unload 2, load 1, unload 1, load 2, serve 2:100",
    ),
    # Embedders.
    case("1 2", embedder=True, unlabelled="1 2", steps="load 2, serve 2:100"),
    case("1 2", {1: 30, 2: 70}, embedder=True, steps="load 2, load 1, serve 1:0 2:100"),
    case("1 2", {1: 50, 2: 50}, embedder=True, steps="load 1, load 2, serve 1:100 2:0"),
    # An explicit load.
    case("1 2", is_explicit=True, broken="2", steps="fail 2, refuse"),
    case(
        "1 2 3",
        {1: 1},
        serving="2",
        is_explicit=True,
        broken="3",
        steps="load 1, fail 3, unload 1, refuse",
    ),
    case(
        "1 2",
        serving="1",
        is_explicit=True,
        unlabelled="2",
        steps="load 2, unload 2, hold 2, refuse",
    ),
    # After an eviction.
    case("1 2", serving="1", evicted=True, steps="load 2, serve 2:100"),
    case("1'", serving="1", evicted=True, broken="1'", steps="fail 1', load 1"),
    case("1 2", {2: 1}, serving="1", evicted=True, broken="2", steps="fail 2, load 1, refuse"),
    case("1 2", serving="2", evicted=True, broken="2", steps="fail 2, refuse"),
    case("1 2", serving="1", evicted=True, slow="2", steps="load 1"),
]


@pytest.mark.parametrize(("listed", "traffic", "state", "steps"), CASES)
def test_the_steps(listed, traffic, state, steps):
    assert follow(listed, traffic, **state) == steps
