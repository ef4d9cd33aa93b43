"""The status of an estimate: the cause that its verdict names, as an enum."""

import enum
from typing import Self


class Status(enum.StrEnum):
    """Whether an `Estimate` has an error bar and, if not, why.

    A verdict is "ok" or "prefix: details", and the value of each member is one such prefix.
    docs/error-bars.md describes the test behind each.

    Attributes:
        OK: The estimate has an error bar.
        TOO_SHORT: The chains span too few autocorrelation times, or too few rare events.
        DRIFTING: The trace, or a slow mode of the run, is not stationary.
        CHAINS_DISAGREE: The chain means differ by more than their fluctuations explain.
        CHAINS_CORRELATED: Neighboring chains covary, so they are not independent.
        CHAINS_DIFFER: The chains sample different boxes or densities.
        CONSTANT: No value changes.
        FROZEN: The value of at least one chain never changes.
        NOT_FINITE: A value is NaN or infinite.
        BIASED: The bias of the fit to the contact gaps may exceed half the standard error.
        IMPOSSIBLE: The estimated density of contacts is negative.
        CAGED: Most particles of some kind have not left their initial positions.
        UNMIXED: The waves of size or of species have not relaxed.
        CRYSTALLIZED: A disordered start froze during the run.
        MELTING: Only some chains of a crystal melted.
        JAMMED: Event chains were cut short.

    Example:
        >>> pj.estimate(np.ones((4, 100))).status is pj.stats.Status.CONSTANT
        True
    """

    OK = "ok"
    TOO_SHORT = "too short"
    DRIFTING = "drifting"
    CHAINS_DISAGREE = "chains disagree"
    CHAINS_CORRELATED = "chains correlated"
    CHAINS_DIFFER = "chains differ"
    CONSTANT = "constant"
    FROZEN = "frozen"
    NOT_FINITE = "not finite"
    BIASED = "biased"
    IMPOSSIBLE = "impossible"
    CAGED = "caged"
    UNMIXED = "unmixed"
    CRYSTALLIZED = "crystallised"
    MELTING = "melting"
    JAMMED = "jammed"

    @classmethod
    def from_verdict(cls, verdict: str) -> Self:
        """The member whose value is the text of `verdict` before its first colon.

        Raises:
            ValueError: If no member has that value.
        """
        return cls(verdict.partition(":")[0])
