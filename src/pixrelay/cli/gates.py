"""The gates of `evaluate`. Each passes only if a whole 95% interval is on the right side."""

from dataclasses import dataclass, replace

from pixrelay.evaluation.differences import Difference
from pixrelay.evaluation.figures import Figure, Verdict


@dataclass(frozen=True)
class Gate:
    flag: str
    limit: float
    verdict: Verdict
    reason: str

    def __str__(self) -> str:
        outcome = "passes" if self.verdict == "above" else "fails"
        return f"{self.flag} {self.limit:g} {outcome}. {self.reason}"

    def naming(self, measure: str) -> "Gate":
        return replace(self, reason=f"{self.reason} This judges the {measure}.")

    def on_partial_run(self) -> "Gate":
        return replace(self, verdict="undecided", reason="A partial run decides nothing.")

    def with_unanswered(self, photos: int) -> "Gate":
        if self.verdict != "above":
            return self
        return replace(self, verdict="undecided", reason=f"{photos} photos got no answer.")


def at_least(flag: str, least: float, figure: Figure, subject: str) -> Gate:
    verdict = figure.against(least)
    reasons = {
        "above": f"The {subject} is at least {least:g}.",
        "below": f"The {subject} is below {least:g}.",
        "undecided": f"Too few photos to decide whether the {subject} is at least {least:g}.",
    }
    return Gate(flag, least, verdict, reasons[verdict])


def max_drop(drop: float, difference: Difference) -> Gate:
    verdict = difference.against(-drop)
    if difference.low > 0:
        reason = "--against is better than --url."
    elif verdict == "above":
        reason = f"--against is at most {drop:g} worse than --url."
    elif verdict == "below":
        reason = f"--against is worse than --url, by more than {drop:g}."
    elif difference.high < 0:
        reason = "--against is worse than --url. Too few photos to decide by how much."
    else:
        reason = f"Too few photos to decide whether --against is at most {drop:g} worse."
        if (needed := difference.photos_needed(drop) or 0) > difference.photos:
            reason += f" An equally good version needs about {needed:,} to pass."
    return Gate("--max-drop", drop, verdict, reason)
