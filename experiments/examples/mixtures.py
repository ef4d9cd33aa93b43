"""Twenty independent configurations at 0.50, of a 10% log-normal sample and of a binary mixture.

Each chain has its own random start. The printed travel and verdicts show that it has left it,
and that even the slowest wave has relaxed.
"""

from packlab_jax import measure, observables, pack, sample, samplers, theory, ureg

spread = samplers.LogNormalRadiusSampler(50 * ureg.nm, geometric_standard_deviation=1.105)
binary = samplers.DiscreteRadiusSampler([50, 30] * ureg.nm, weights=[25, 75])
for name, sizes in ("spread_s.png", spread), ("binary_s.png", binary):
    print(run := sample(pack(100, 0.5, radius=sizes, chains=20), sweeps=500_000, burn_in=500_000))
    py = theory.percus_yevick(0.5, run.final.radii).structure_factor
    measure(run.final, observables.structure_factor(bins=60)).plot(theory=py).figure.savefig(name)
