"""Decides which versions of one model serve. `next_step` is pure; `follower.py` carries it out.

The rules:

1. Requests that name no version follow `traffic`. Without it, the newest version that loads gets
   them all. The versions that `traffic` names and those of `version_policy` are kept loaded.
2. A model that isn't serving yet is refused unless every version with the largest share loads.
   A smaller share of a version that doesn't load goes to the largest, so no canary gains by it.
3. A model that is serving never gets worse. It changes its shares only once every version with a
   share has loaded, and a version whose new files don't load serves on from the old ones.
4. A rollback waits only for the version that it goes back to: its smaller shares are treated as
   in rule 2. No change waits for a version without a share, or for a newer one that is slow.
5. A version that lacks the recipe or the labels of the one before it is held back, unless
   `traffic` or `version_policy` names it. So is one without a config.yaml, if it lacks the hook,
   the task or the scores that the last such file states.
6. An embedder's traffic is never split, since two versions' vectors can't share an index. The
   largest share gets it all.
7. An explicit load makes the whole change, or none of it.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from pixrelay_predictor.storage.pbtxt import VersionPolicy

RECIPE, OWN_RECIPE, LABELS, HOOK = "a recipe", "a recipe of its own", "labels", "a Preprocess class"
PARTS = frozenset({RECIPE, OWN_RECIPE, LABELS})  # a version must keep these, whatever their source
_MOST_EXAMINED = 2  # the version before, and the one before that if it is broken


class Build(NamedTuple):
    """A version with one particular state of its files and config. `stamp` is their hash."""

    version: str
    stamp: str


class Traits(NamedTuple):
    """What a build turned out to have when it was opened. Rules 5 and 6 depend on it."""

    parts: frozenset[str]  # any of PARTS and HOOK, and settings such as "scores: sigmoid"
    is_embedder: bool = False


class Precedent(NamedTuple):
    """The parts of an earlier version, which a later one is expected to have too."""

    version: str
    parts: frozenset[str]


@dataclass(frozen=True)
class Plan:
    """The builds that serve, and their shares."""

    builds: Mapping[str, Build]
    traffic: Mapping[str, float]

    @cached_property
    def main(self) -> Build:
        return self.builds[_largest(self.traffic)[0]]


@dataclass(frozen=True)
class Wanted:
    """What the repository asks for. The mappings are keyed by version."""

    builds: Mapping[str, Build]
    traffic: Mapping[str, float] = field(default_factory=dict)
    policy: VersionPolicy = field(default_factory=VersionPolicy)
    changing: Collection[str] = ()  # still being written or deleted
    # For each version without a config.yaml, what the nearest earlier config.yaml states.
    precedents: Mapping[str, Precedent] = field(default_factory=dict)
    is_explicit: bool = False


@dataclass(frozen=True)
class Loaded:
    plan: Plan | None = None  # kept when the model is evicted
    ready: Collection[Build] = ()  # could serve now
    # Of every build that has been loaded or examined. None: it couldn't be examined.
    traits: Mapping[Build, Traits | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Faults:
    failed: Collection[Build] = ()  # and not yet due for another try
    slow: Collection[Build] = ()  # still loading, after a long time


@dataclass(frozen=True)
class Load:
    build: Build


@dataclass(frozen=True)
class Examine:
    """Learn the traits of an earlier version, to compare a later one with it."""

    build: Build


@dataclass(frozen=True)
class Serve:
    plan: Plan


@dataclass(frozen=True)
class Unload:
    build: Build


@dataclass(frozen=True)
class Rest:
    """The policy has nothing to do until the repository changes, a load ends or a retry is due."""

    held_back: Mapping[str, str] = field(default_factory=dict)  # with the reason, by version
    refusal: str = ""  # why the repository isn't followed
    is_waiting: bool = False  # it will be followed once an upload or a slow load has ended


Step = Load | Examine | Serve | Unload | Rest


def expected_plan(wanted: Wanted, loaded: Loaded, faults: Faults) -> Plan | None:
    """What will serve, if every build that hasn't been tried loads."""
    return _Choice(wanted, loaded, faults).plan()


def next_step(wanted: Wanted, loaded: Loaded, faults: Faults) -> Step:
    choice = _Choice(wanted, loaded, faults)
    plan = choice.plan()
    builds = [*plan.builds.values()] if plan else []
    standing = loaded.plan.builds if loaded.plan and plan else {}
    spare = [build for build in loaded.ready if build not in (*builds, *standing.values())]
    if spare and not choice.is_waiting:  # first, as the next load may need its memory
        return Unload(min(spare))
    if choice.unexamined:
        return Examine(choice.unexamined[0])
    if plan and (missing := [build for build in builds if build not in loaded.ready]):
        urgent = [b for b in missing if b == plan.main or b.version in choice.required]
        is_serving = standing and all(build in loaded.ready for build in standing.values())
        if is_serving and not (urgent or wanted.is_explicit):  # rule 4: don't wait for the rest
            # A version that the missing one would replace stays, as that load may fail.
            at_hand = {v: b for v, b in standing.items() if v in plan.builds or v in wanted.builds}
            at_hand |= {build.version: build for build in builds if build not in missing}
            if (interim := choice.plan_for(at_hand, plan.traffic)) != loaded.plan:
                return Serve(interim)
        return Load((urgent or missing)[0])
    if plan and plan != loaded.plan:
        return Serve(plan)
    return Rest(choice.held_back, choice.refusal, choice.is_waiting)


class _Choice:
    """Plans as if every build that isn't known to fail will load."""

    def __init__(self, wanted: Wanted, loaded: Loaded, faults: Faults) -> None:
        self._wanted, self._loaded, self._faults = wanted, loaded, faults
        self._main = loaded.plan.main if loaded.plan else None
        self._named = [*wanted.traffic, *wanted.policy.specific]
        self._pending: set[str] = set()  # versions that are being uploaded, or are slow to load
        self._failed: set[str] = set()
        self.held_back: dict[str, str] = {}
        self.unexamined: list[Build] = []
        self.required: list[str] = []  # no new plan serves without these versions
        self.refusal = ""
        self.is_waiting = False

    def plan(self) -> Plan | None:
        return self._best_plan() or self._standing_plan()

    def _best_plan(self) -> Plan | None:
        wanted = self._wanted
        builds = {version: build for version in self._named if (build := self._pick(version))}
        newest = 0
        for version in _newest_first({*wanted.builds, *wanted.changing}):
            if newest == wanted.policy.latest:
                break
            if build := self._pick(version):
                builds[version], newest = build, newest + 1
        shares = {version: share for version, share in wanted.traffic.items() if share}
        if not self._is_acceptable(builds, shares):
            return None
        return self.plan_for(builds, shares or {_newest_first(builds)[0]: 100})

    def _standing_plan(self) -> Plan | None:
        """The last plan, without any build that can't be loaded again after an eviction."""
        if not (plan := self._loaded.plan):
            return None
        builds = {v: build for v, build in plan.builds.items() if self._may_serve(build)}
        return self.plan_for(builds, plan.traffic) if plan.main.version in builds else None

    def _is_acceptable(self, builds: Mapping[str, Build], shares: Mapping[str, float]) -> bool:
        wanted, main, largest = self._wanted, self._main, _largest(shares)
        is_rollback = main and largest and int(largest[-1]) < int(main.version)
        if wanted.is_explicit or (main and not is_rollback):
            self.required = [*shares, *wanted.policy.specific]
            refusal = "nothing changes until version {} can be loaded"
        else:
            self.required = largest
            refusal = "version {} has the largest share of the traffic, and can't be loaded"
        lacking = [version for version in self.required if version not in builds]
        if wanted.is_explicit:
            lacking += [*self._failed, *self.held_back]
        # An evicted model must not come back as an older version because its store is down.
        if main and not (shares or self._may_serve(main)) and main.version in wanted.builds:
            are_all_older = all(int(version) < int(main.version) for version in builds)
            lacking += [main.version] if are_all_older else []
        if broken := [version for version in lacking if version not in self._pending]:
            self.refusal = refusal.format(broken[0])
        elif lacking or (self._pending and not builds):
            self.is_waiting = True
        elif not builds:
            self.refusal = "no version can be loaded" if wanted.builds else "it has no version"
        return not (self.refusal or self.is_waiting)

    def plan_for(self, builds: Mapping[str, Build], shares: Mapping[str, float]) -> Plan:
        """Gives the shares of absent versions, and all of an embedder's, to the largest."""
        traffic = {version: share for version, share in shares.items() if version in builds}
        largest = _largest(traffic)[0]
        if any((each := self._loaded.traits.get(builds[v])) and each.is_embedder for v in traffic):
            traffic = {largest: traffic[largest]}
        traffic[largest] += sum(shares[version] for version in shares if version not in traffic)
        return Plan(builds, traffic)

    def _pick(self, version: str) -> Build | None:
        """The build that this version is to serve from, if there is one."""
        new = self._wanted.builds.get(version)
        old = self._loaded.plan.builds.get(version) if self._loaded.plan else None
        is_newer = self._main and int(version) > int(self._main.version)
        if version in self._wanted.changing or ((old or is_newer) and new in self._faults.slow):
            self._pending.add(version)
        elif not new:
            return None
        elif not self._may_serve(new):
            self._failed.add(version)
        elif reason := self._reason_to_hold(new, old):
            self.held_back[version] = reason
            old = None if old == new else old
        else:
            return new
        return old if old and self._may_serve(old) else None

    def _may_serve(self, build: Build) -> bool:
        return build in self._loaded.ready or build not in self._faults.failed

    def _reason_to_hold(self, new: Build, old: Build | None) -> str:
        if new.version in self._named or not (traits := self._loaded.traits.get(new)):
            return ""
        for version, parts in self._precedents(new, old, traits):
            if lacks := parts - traits.parts:
                has = "it had" if version == new.version else f"version {version} has"
                return (
                    f"it is held back, as it lacks {min(lacks)}, which {has}; "
                    "upload its config.yaml, or name it in traffic to serve it as it is"
                )
        return ""

    def _precedents(self, new: Build, old: Build | None, traits: Traits) -> Iterator[Precedent]:
        """Yields known precedents first, as examining an older version may mean converting it."""
        wanted, known, main = self._wanted, self._loaded.traits, self._main
        is_newer = main and int(main.version) <= int(new.version)
        for build in filter(None, [old, main] if is_newer else [old]):
            yield Precedent(build.version, self._parts_of(build))
        if stated := wanted.precedents.get(new.version):
            shown = known.get(wanted.builds[stated.version])  # a flag may have overridden the file
            yield stated._replace(parts=stated.parts & shown.parts) if shown else stated

        usual = PARTS - {LABELS} if traits.is_embedder else PARTS
        may_lack = not is_newer and (self._parts_of(main) if main else usual) - traits.parts
        earlier = (v for v in wanted.builds if int(v) < int(new.version))
        for version in _newest_first({*earlier} - {*wanted.changing})[:_MOST_EXAMINED]:
            if known.get(build := wanted.builds[version]):
                yield Precedent(version, self._parts_of(build))
                return
            if build not in known and build not in self._faults.failed:
                if may_lack:
                    self.unexamined.append(build)
                return

    def _parts_of(self, build: Build) -> frozenset[str]:
        return traits.parts & PARTS if (traits := self._loaded.traits.get(build)) else frozenset()


def _largest(shares: Mapping[str, float]) -> list[str]:
    """The versions with the largest share, oldest first."""
    most = max(shares.values(), default=0)
    return sorted((version for version in shares if shares[version] == most), key=int)


def _newest_first(versions: Iterable[str]) -> list[str]:
    return sorted(versions, key=int, reverse=True)
