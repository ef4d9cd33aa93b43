"""The record that a stack of configurations keeps of the run that made it.

Pickles store the names of these classes and of their fields.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Int


@dataclasses.dataclass(frozen=True)
class Assessment:
    """Whether a run sampled equilibrium.

    Attributes:
        phase: The phase that was detected, such as "fluid"; None if it is unknown.
        verdict: The reason why no estimate of the run is reliable; None if there is no such reason.
        species_verdict: The same, for only the estimates that distinguish species.
        is_disordered: Whether the chains began as a fluid, so that any crystal formed from one.
        shares_long_waves: Whether the chains inherit their long density waves from one start.
        has_relaxed_waves: Whether the burn-in exceeded the relaxation time of the longest wave.
        relaxation_sweeps: The number of sweeps in which a fluid's particles move one diameter.
        step_hint: The hint for any slow trace, if the step size is the cause.
        notes: Remarks for the user that do not invalidate an estimate.
    """

    phase: str | None = None
    verdict: str | None = None
    species_verdict: str | None = None
    is_disordered: bool = False
    shares_long_waves: bool = False
    has_relaxed_waves: bool = False
    relaxation_sweeps: float = 0
    step_hint: str | None = None
    notes: tuple[str, ...] = ()


class History(NamedTuple):
    """The properties of its starts that the assessment of a new run depends on.

    Attributes:
        is_correlated: Whether some starts come from one chain, or share its long density waves.
        is_disordered: Whether some start descends from a fluid.
        is_equilibrated: Whether all starts are fluids from runs that had no verdict against them.
    """

    is_correlated: bool = False
    is_disordered: bool = False
    is_equilibrated: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Provenance:
    """The origin of each configuration of a stack. It is indexed along with the stack.

    Attributes:
        chains: The index of the chain that each configuration comes from.
        sweeps: The sweep of that chain at which it was stored.
        assessments: One for each chain of the whole run, indexed by `chains`.
    """

    chains: Int[np.ndarray, "*stack"]
    sweeps: Int[np.ndarray, "*stack"]
    assessments: tuple[Assessment, ...]

    @classmethod
    def from_starts(cls, chain_count: int, is_disordered: bool) -> Self:
        """The provenance of starts that have not been sampled yet."""
        assessments = (Assessment(is_disordered=is_disordered),) * chain_count
        return cls(np.arange(chain_count), np.zeros(chain_count, int), assessments)

    @property
    def assessment(self) -> Assessment:
        """The first assessment of these chains that has a verdict, or else the first of all."""
        assessments = self.list_assessments()
        return next((each for each in assessments if each.verdict), assessments[0])

    @property
    def history(self) -> History:
        """The summary for a run that starts from these configurations."""
        assessments = self.list_assessments()
        has_repeated_chain = np.unique(self.chains).size < self.chains.size
        shares_long_waves = any(each.shares_long_waves for each in assessments)
        return History(
            is_correlated=has_repeated_chain or shares_long_waves,
            is_disordered=any(each.is_disordered for each in assessments),
            is_equilibrated=all(map(_is_equilibrated_fluid, assessments)),
        )

    def list_assessments(self) -> list[Assessment]:
        """The distinct assessments of these chains, in chain order."""
        return list(dict.fromkeys(self.assessments[chain] for chain in np.unique(self.chains)))

    def select_configurations(self, stack_index: Any) -> Self:
        """The provenance of the configurations at `stack_index`."""
        return dataclasses.replace(
            self,
            chains=np.asarray(self.chains[stack_index]),
            sweeps=np.asarray(self.sweeps[stack_index]),
        )


def _is_equilibrated_fluid(assessment: Assessment) -> bool:
    return assessment.phase == "fluid" and not (assessment.verdict or assessment.species_verdict)
