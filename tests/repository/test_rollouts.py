"""The policy's rules hold over any order of uploads, deletions, faults, evictions and restarts."""

import json
import logging
import math

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from pixrelay_predictor.registry import faults, follower, listings, repository
from tests.repository.simulation import Loop, Pod, World, at_once

NAMES = "pets", "vectors"
NAME, VERSION = st.sampled_from(NAMES), st.sampled_from("1234")
CONTROL = st.sampled_from(["poll", "lazy"])
TRAFFIC = st.dictionaries(VERSION, st.sampled_from([0, 10, 50, 90]), max_size=3)


class Rollouts(RuleBasedStateMachine):
    """Each change is followed by two polls, and the invariant then judges what serves."""

    def __init__(self, loop):
        super().__init__()
        self.loop, self.world, self.pod = loop, World(), None
        self.served = {}  # the last metadata, by name
        self.traffic = {name: {} for name in NAMES}  # None: the config is empty or refused
        self.recent = {name: [{}] for name in NAMES}  # traffic that the pod may still be following
        self.deleted = set()
        self.troubled = set()  # models that may be waiting to retry

    def teardown(self):
        if self.pod:
            self.pod.stop()

    def versions(self, name):
        paths = (path.split("/") for path in self.world.files)
        return sorted({path[1] for path in paths if path[0] == name and len(path) == 3})

    def is_good(self, name, version):
        return self.world.files.get(f"{name}/{version}/model", (0, ""))[1] == "good"

    def has_labels(self, name, version):
        return f"{name}/{version}/config.yaml" in self.world.files

    def is_sound(self, name):
        """Nothing is wrong with this model, whatever is wrong with the other."""
        versions, traffic = self.versions(name), self.traffic[name]
        if self.world.outage or name in self.troubled or traffic is None or not versions:
            return False
        needed = {*traffic, versions[-1]}
        return all(self.is_good(name, v) and self.has_labels(name, v) for v in needed)

    def poll(self):
        for _ in range(2):
            self.loop.settle(5.5)
            self.loop.result_of(self.pod.registry.poll())

    @initialize(control=CONTROL)
    def begin(self, control):
        for name in NAMES:
            self.upload(name, "2", "good", True)
        self.restart(control)

    @rule(
        name=NAME,
        version=VERSION,
        model=st.sampled_from(["good", "good", "good", "bad file", "bad graph"]),
        with_config=st.booleans(),
    )
    def upload(self, name, version, model, with_config):
        self.world.write(f"{name}/{version}/model", model)
        self.world.files.pop(f"{name}/{version}/config.yaml", None)
        if with_config:
            self.upload_config(name, version)

    @rule(name=NAME, version=VERSION)
    def upload_config(self, name, version):
        self.world.write(f"{name}/{version}/config.yaml", "labels: [cat]")

    @rule(name=NAME, version=VERSION)
    def delete(self, name, version):
        if self.versions(name) != [version]:
            self.deleted.add((name, version))
            for file in ("model", "config.yaml"):
                self.world.files.pop(f"{name}/{version}/{file}", None)

    @rule(name=NAME, traffic=TRAFFIC)
    def share(self, name, traffic):
        text = f"traffic: {json.dumps(traffic)}" if traffic else "# No traffic."
        self.world.write(f"{name}/config.yaml", text)
        self.traffic[name] = None if traffic and not any(traffic.values()) else traffic
        self.recent[name] += [traffic] * (self.traffic[name] is not None)

    @rule(name=NAME, version=VERSION, stalls=st.booleans())
    def fail_to_download(self, name, version, stalls):
        (self.world.stalled if stalls else self.world.unreadable).add((name, version))
        self.troubled.add(name)

    @rule(outage=st.sampled_from(["down", "empty"]))
    def fail_to_list(self, outage):
        self.world.outage = outage
        self.troubled.update(NAMES)
        self.check()
        self.world.outage = None

    @rule(name=NAME)
    def recover(self, name):
        for pairs in (self.world.stalled, self.world.unreadable):
            pairs -= {pair for pair in pairs if pair[0] == name}
        self.poll()
        self.loop.settle(601)
        self.troubled.discard(name)

    @rule(name=NAME)
    def evict(self, name):
        self.pod.evict(name)

    @rule(name=NAME, canary=st.booleans())
    def roll_back(self, name, canary):
        """While a newer version's download stalls."""
        if not (was := self.served.get(name)) or was.version in "14" or name in self.troubled:
            return
        self.upload(name, "1", "good", True)
        self.upload(name, "4", "good", True)
        self.fail_to_download(name, "4", stalls=True)
        self.share(name, {"1": 90, "4": 10} if canary else {"1": 100})
        self.poll()
        if not self.pod.serves(name):  # one that was evicted gives version 4 five seconds
            assert self.pod.is_lazy
            self.loop.settle(5.5)
        assert self.pod.serves(name).traffic == {"1": 100}

    @rule(name=NAME, control=CONTROL, model=st.sampled_from(["bad file", "bad graph"]))
    def restart_with_only_a_canary(self, name, control, model):
        self.upload(name, "1", model, True)
        self.upload(name, "3", "good", True)
        self.share(name, {"1": 90, "3": 10})
        self.restart(control)

    @rule(control=CONTROL)
    def restart(self, control):
        if not (new := Pod(self.world, self.loop, control)).start():
            assert not all(map(self.is_sound, NAMES))
            return new.stop()  # the rollout stops, and the old pod serves on
        self.teardown()
        self.pod, self.served, self.deleted = new, {}, set()
        for name in NAMES:
            self.recent[name] = [self.traffic[name] or {}]
            assert new.is_lazy or new.serves(name)
            if info := new.serves(name):
                self.check_new_pod(name, info)
                self.served[name] = info
        return None

    def check_new_pod(self, name, info):
        def loads(version):
            return self.is_good(name, version) and (name, version) not in self.world.unreadable

        traffic = self.traffic[name]
        assert traffic is not None
        if traffic:
            assert all(loads(v) for v in traffic if traffic[v] == max(traffic.values()))
            return
        versions = [*filter(loads, self.versions(name))]
        assert not any(self.has_labels(name, v) for v in versions if v > info.version)
        assert info.labels or not any(self.has_labels(name, v) for v in versions)

    @invariant()
    def check(self):
        self.poll()
        for name in NAMES:
            assert self.pod.is_ready(name) or not self.is_sound(name)
            was, now = self.served.get(name), self.pod.serves(name)
            if not now:
                is_stalled = any(pair[0] == name for pair in self.world.stalled)
                assert self.pod.is_lazy and (is_stalled or not was) and not self.is_sound(name)
                continue
            assert len(now.traffic) == 1 or name != "vectors"
            if was:
                self.check_change(name, was, now)
            if self.is_sound(name):
                self.check_followed(name, now)
            self.served[name] = now

    def check_change(self, name, was, now):
        recent = self.recent[name]
        if now.traffic != was.traffic:
            assert any(_gives_no_canary_more(now.traffic, traffic) for traffic in recent)
        is_named = any(now.version in traffic for traffic in recent)
        if was.labels and not now.labels and now.version >= was.version:
            assert is_named
        if now.version < was.version and not any(recent):
            # It may also give way to an earlier version that has the labels that it lacks.
            assert (name, was.version) in self.deleted or (now.labels and not was.labels)

    def check_followed(self, name, now):
        newest, traffic = self.versions(name)[-1], self.traffic[name]
        wanted = {v: share for v, share in traffic.items() if share} or {newest: 100}
        if name == "vectors":
            wanted = {max(sorted(wanted), key=wanted.get): sum(wanted.values())}
        assert now.traffic == wanted
        in_memory = [each.info.version for each in self.pod.in_memory if each.info.name == name]
        assert sorted(now.versions) == sorted(in_memory) == sorted({*traffic, newest})
        self.recent[name] = [traffic]
        self.deleted -= {pair for pair in self.deleted if pair[0] == name}


def _gives_no_canary_more(served, traffic):
    if not traffic:
        return len(served) == 1
    largest = max(traffic.values())
    return all(traffic.get(v) in (share, largest) for v, share in served.items())


@pytest.fixture
def loop(monkeypatch):
    loop = Loop()
    monkeypatch.setattr(faults, "monotonic", loop.time)
    monkeypatch.setattr(repository, "POLL_EVERY", math.inf)
    for module in (follower, listings):
        monkeypatch.setattr(module, "in_daemon_thread", at_once)
    unhandled = []
    loop.set_exception_handler(lambda _, context: unhandled.append(context))
    logging.disable(logging.ERROR)
    yield loop
    logging.disable(logging.NOTSET)
    loop.close()
    assert not unhandled


def test_an_earlier_version_that_never_arrives_delays_the_start_for_a_minute_at_most(loop):
    world = World()
    for version in "12":
        world.write(f"pets/{version}/model", "good")
    world.stalled.add(("pets", "1"))
    pod = Pod(world, loop, "poll")
    start = loop.create_task(pod.registry.start())
    for seconds, is_ready in ((0, False), (59, False), (2, True)):
        loop.settle(seconds)
        assert start.done() == pod.registry.ready() == is_ready
    assert pod.serves("pets").version == "2"
    pod.stop()


@pytest.mark.parametrize("examples", [25, pytest.param(400, marks=pytest.mark.large)])
def test_the_rules_hold(loop, examples):
    limits = settings(
        max_examples=examples,
        stateful_step_count=30,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(0)(lambda: Rollouts(loop)), settings=limits)
