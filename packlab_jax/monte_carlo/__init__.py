"""PackLab's Monte Carlo API. docs/packlab.md lists every difference from PackLab.

Everything here is three-dimensional, takes lengths as quantities and returns them in meters.

Results, domains, configurations, options and statistics can be pickled. The modules of those
classes and their attribute names, private ones included, are therefore a stored format.
"""

from packlab_jax.monte_carlo.archives import LoadedPackingConfiguration, load_packing, save_packing
from packlab_jax.monte_carlo.configuration import PackingConfiguration
from packlab_jax.monte_carlo.diagnostics import (
    MetropolisDiagnosticReport,
    run_metropolis_diagnostics,
)
from packlab_jax.monte_carlo.domain import PackingDomain
from packlab_jax.monte_carlo.estimator import PackingEstimate, PackingEstimator
from packlab_jax.monte_carlo.metropolis import MetropolisSimulator
from packlab_jax.monte_carlo.options import MetropolisOptions, RSAOptions
from packlab_jax.monte_carlo.result import PackingResult
from packlab_jax.monte_carlo.rsa import RSASimulator
from packlab_jax.monte_carlo.statistics import MetropolisStatistics, PackingStatistics

__all__ = [
    "LoadedPackingConfiguration",
    "MetropolisDiagnosticReport",
    "MetropolisOptions",
    "MetropolisSimulator",
    "MetropolisStatistics",
    "PackingConfiguration",
    "PackingDomain",
    "PackingEstimate",
    "PackingEstimator",
    "PackingResult",
    "PackingStatistics",
    "RSAOptions",
    "RSASimulator",
    "load_packing",
    "run_metropolis_diagnostics",
    "save_packing",
]
