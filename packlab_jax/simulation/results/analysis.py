"""The part of a run's result whose computation runs JAX programs.

A pickle stores it, because a process that was forked after JAX started cannot run them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from packlab_jax.analysis import crystals
from packlab_jax.packing import Packing
from packlab_jax.provenance import Assessment, Provenance
from packlab_jax.simulation.diagnostics.assessment import assess_chains
from packlab_jax.simulation.results.estimates import estimate_run
from packlab_jax.simulation.run_config import RunConfig, RunProgress
from packlab_jax.stats.estimate import Estimate
from packlab_jax.units import Length, make_read_only


class RunAnalysis(NamedTuple):
    """The assessment of each chain, and the trace and estimate of each observable by its name."""

    crystallinity: Float[np.ndarray, " chains"] | None  # None if a released pickle lacks it
    assessments: tuple[Assessment, ...]
    traces: Mapping[str, Any]
    estimates: Mapping[str, Estimate]


def analyze_run(
    config: RunConfig, progress: RunProgress, final: Packing, displacements: Length
) -> RunAnalysis:
    """Assess the finished chains, and estimate the observables under that assessment."""
    crystallinity = make_read_only(crystals.compute_crystallinity(final))
    assessments = assess_chains(config, progress, final, crystallinity, displacements)
    provenance = make_final_provenance(config, assessments)
    traces, estimates = estimate_run(config, progress, final, provenance.assessment)
    return RunAnalysis(crystallinity, assessments, traces, estimates)


def make_final_provenance(config: RunConfig, assessments: tuple[Assessment, ...]) -> Provenance:
    """Return the provenance of the last configuration of each chain."""
    chain_count = len(config.start)
    sweeps = np.full(chain_count, config.options.sweeps)
    return Provenance(np.arange(chain_count), sweeps, assessments)
