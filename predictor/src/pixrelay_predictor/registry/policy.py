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


class Revision(NamedTuple):
    """A version with one particular state of its files and config. `stamp` is their hash."""

    version: str
    stamp: str


class Capabilities(NamedTuple):
    """What a revision turned out to have when it was opened. Rules 5 and 6 depend on it."""

    parts: frozenset[str]  # any of PARTS and HOOK, and settings such as "scores: sigmoid"
    is_embedder: bool = False


class Precedent(NamedTuple):
    """The parts of an earlier version, which a later one is expected to have too."""

    version: str
    parts: frozenset[str]


@dataclass(frozen=True)
class Plan:
    """The revisions that serve, and their shares."""

    revisions: Mapping[str, Revision]
    traffic: Mapping[str, float]

    @cached_property
    def main(self) -> Revision:
        return self.revisions[_largest(self.traffic)[0]]


@dataclass(frozen=True)
class Wanted:
    """What the repository asks for. The mappings are keyed by version."""

    revisions: Mapping[str, Revision]
    traffic: Mapping[str, float] = field(default_factory=dict)
    policy: VersionPolicy = field(default_factory=VersionPolicy)
    changing: Collection[str] = ()  # still being written or deleted
    # For each version without a config.yaml, what the nearest earlier config.yaml states.
    precedents: Mapping[str, Precedent] = field(default_factory=dict)
    is_explicit: bool = False


@dataclass(frozen=True)
class Loaded:
    plan: Plan | None = None  # kept when the model is evicted
    ready: Collection[Revision] = ()  # could serve now
    # Of every revision that has been loaded or examined. None: it couldn't be examined.
    capabilities: Mapping[Revision, Capabilities | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Faults:
    failed: Collection[Revision] = ()  # and not yet due for another try
    slow: Collection[Revision] = ()  # still loading, after a long time


@dataclass(frozen=True)
class Load:
    revision: Revision


@dataclass(frozen=True)
class Examine:
    """Learn the capabilities of an earlier version, to compare a later one with it."""

    revision: Revision


@dataclass(frozen=True)
class Serve:
    plan: Plan


@dataclass(frozen=True)
class Unload:
    revision: Revision


@dataclass(frozen=True)
class Rest:
    """The policy has nothing to do until the repository changes, a load ends or a retry is due."""

    held_back: Mapping[str, str] = field(default_factory=dict)  # with the reason, by version
    refusal: str = ""  # why the repository isn't followed
    is_waiting: bool = False  # it will be followed once an upload or a slow load has ended


Step = Load | Examine | Serve | Unload | Rest


def expected_plan(wanted: Wanted, loaded: Loaded, faults: Faults) -> Plan | None:
    """What will serve, if every revision that hasn't been tried loads."""
    return _Choice(wanted, loaded, faults).plan()


def next_step(wanted: Wanted, loaded: Loaded, faults: Faults) -> Step:
    choice = _Choice(wanted, loaded, faults)
    plan = choice.plan()
    revisions = [*plan.revisions.values()] if plan else []
    standing = loaded.plan.revisions if loaded.plan and plan else {}
    spare = [
        revision for revision in loaded.ready if revision not in (*revisions, *standing.values())
    ]
    if spare and not choice.is_waiting:  # first, as the next load may need its memory
        return Unload(min(spare))
    if choice.unexamined:
        return Examine(choice.unexamined[0])
    if plan and (missing := [revision for revision in revisions if revision not in loaded.ready]):
        urgent = [r for r in missing if r == plan.main or r.version in choice.required]
        is_serving = standing and all(revision in loaded.ready for revision in standing.values())
        if is_serving and not (urgent or wanted.is_explicit):  # rule 4: don't wait for the rest
            # A version that the missing one would replace stays, as that load may fail.
            at_hand = {
                v: r for v, r in standing.items() if v in plan.revisions or v in wanted.revisions
            }
            at_hand |= {
                revision.version: revision for revision in revisions if revision not in missing
            }
            if (interim := choice.plan_for(at_hand, plan.traffic)) != loaded.plan:
                return Serve(interim)
        return Load((urgent or missing)[0])
    if plan and plan != loaded.plan:
        return Serve(plan)
    return Rest(choice.held_back, choice.refusal, choice.is_waiting)


class _Choice:
    """Plans as if every revision that isn't known to fail will load."""

    def __init__(self, wanted: Wanted, loaded: Loaded, faults: Faults) -> None:
        self._wanted, self._loaded, self._faults = wanted, loaded, faults
        self._main = loaded.plan.main if loaded.plan else None
        self._named = [*wanted.traffic, *wanted.policy.specific]
        self._pending: set[str] = set()  # versions that are being uploaded, or are slow to load
        self._failed: set[str] = set()
        self.held_back: dict[str, str] = {}
        self.unexamined: list[Revision] = []
        self.required: list[str] = []  # no new plan serves without these versions
        self.refusal = ""
        self.is_waiting = False

    def plan(self) -> Plan | None:
        return self._best_plan() or self._standing_plan()

    def _best_plan(self) -> Plan | None:
        wanted = self._wanted
        revisions = {
            version: revision for version in self._named if (revision := self._pick(version))
        }
        newest = 0
        for version in _newest_first({*wanted.revisions, *wanted.changing}):
            if newest == wanted.policy.latest:
                break
            if revision := self._pick(version):
                revisions[version], newest = revision, newest + 1
        shares = {version: share for version, share in wanted.traffic.items() if share}
        if not self._is_acceptable(revisions, shares):
            return None
        return self.plan_for(revisions, shares or {_newest_first(revisions)[0]: 100})

    def _standing_plan(self) -> Plan | None:
        """The last plan, without any revision that can't be loaded again after an eviction."""
        if not (plan := self._loaded.plan):
            return None
        revisions = {
            v: revision for v, revision in plan.revisions.items() if self._may_serve(revision)
        }
        return self.plan_for(revisions, plan.traffic) if plan.main.version in revisions else None

    def _is_acceptable(
        self, revisions: Mapping[str, Revision], shares: Mapping[str, float]
    ) -> bool:
        wanted, main, largest = self._wanted, self._main, _largest(shares)
        is_rollback = main and largest and int(largest[-1]) < int(main.version)
        if wanted.is_explicit or (main and not is_rollback):
            self.required = [*shares, *wanted.policy.specific]
            refusal = "nothing changes until version {} can be loaded"
        else:
            self.required = largest
            refusal = "version {} has the largest share of the traffic, and can't be loaded"
        lacking = [version for version in self.required if version not in revisions]
        if wanted.is_explicit:
            lacking += [*self._failed, *self.held_back]
        # An evicted model must not come back as an older version because its store is down.
        if main and not (shares or self._may_serve(main)) and main.version in wanted.revisions:
            are_all_older = all(int(version) < int(main.version) for version in revisions)
            lacking += [main.version] if are_all_older else []
        if broken := [version for version in lacking if version not in self._pending]:
            self.refusal = refusal.format(broken[0])
        elif lacking or (self._pending and not revisions):
            self.is_waiting = True
        elif not revisions:
            self.refusal = "no version can be loaded" if wanted.revisions else "it has no version"
        return not (self.refusal or self.is_waiting)

    def plan_for(self, revisions: Mapping[str, Revision], shares: Mapping[str, float]) -> Plan:
        """Gives the shares of absent versions, and all of an embedder's, to the largest."""
        traffic = {version: share for version, share in shares.items() if version in revisions}
        largest = _largest(traffic)[0]
        if any(
            (each := self._loaded.capabilities.get(revisions[v])) and each.is_embedder
            for v in traffic
        ):
            traffic = {largest: traffic[largest]}
        traffic[largest] += sum(shares[version] for version in shares if version not in traffic)
        return Plan(revisions, traffic)

    def _pick(self, version: str) -> Revision | None:
        """The revision that this version is to serve from, if there is one."""
        new = self._wanted.revisions.get(version)
        old = self._loaded.plan.revisions.get(version) if self._loaded.plan else None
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

    def _may_serve(self, revision: Revision) -> bool:
        return revision in self._loaded.ready or revision not in self._faults.failed

    def _reason_to_hold(self, new: Revision, old: Revision | None) -> str:
        if new.version in self._named or not (capabilities := self._loaded.capabilities.get(new)):
            return ""
        for version, parts in self._precedents(new, old, capabilities):
            if lacks := parts - capabilities.parts:
                has = "it had" if version == new.version else f"version {version} has"
                return (
                    f"it is held back, as it lacks {min(lacks)}, which {has}; "
                    "upload its config.yaml, or name it in traffic to serve it as it is"
                )
        return ""

    def _precedents(
        self, new: Revision, old: Revision | None, capabilities: Capabilities
    ) -> Iterator[Precedent]:
        """Yields known precedents first, as examining an older version may mean converting it."""
        wanted, known, main = self._wanted, self._loaded.capabilities, self._main
        is_newer = main and int(main.version) <= int(new.version)
        for revision in filter(None, [old, main] if is_newer else [old]):
            yield Precedent(revision.version, self._parts_of(revision))
        if stated := wanted.precedents.get(new.version):
            shown = known.get(
                wanted.revisions[stated.version]
            )  # a flag may have overridden the file
            yield stated._replace(parts=stated.parts & shown.parts) if shown else stated

        usual = PARTS - {LABELS} if capabilities.is_embedder else PARTS
        may_lack = not is_newer and (self._parts_of(main) if main else usual) - capabilities.parts
        earlier = (v for v in wanted.revisions if int(v) < int(new.version))
        for version in _newest_first({*earlier} - {*wanted.changing})[:_MOST_EXAMINED]:
            if known.get(revision := wanted.revisions[version]):
                yield Precedent(version, self._parts_of(revision))
                return
            if revision not in known and revision not in self._faults.failed:
                if may_lack:
                    self.unexamined.append(revision)
                return

    def _parts_of(self, revision: Revision) -> frozenset[str]:
        return (
            capabilities.parts & PARTS
            if (capabilities := self._loaded.capabilities.get(revision))
            else frozenset()
        )


def _largest(shares: Mapping[str, float]) -> list[str]:
    """The versions with the largest share, oldest first."""
    most = max(shares.values(), default=0)
    return sorted((version for version in shares if shares[version] == most), key=int)


def _newest_first(versions: Iterable[str]) -> list[str]:
    return sorted(versions, key=int, reverse=True)
