"""A log-normal sample and a mixture between two walls: their pressure and density profiles."""

from packlab_jax import measure, observables, pack, sample, samplers, ureg

spread = samplers.LogNormalRadiusSampler(50 * ureg.nm, geometric_standard_deviation=1.105)
binary = samplers.DiscreteRadiusSampler([50, 30] * ureg.nm, weights=[40, 120])
for name, sizes in ("spread_slit.png", spread), ("binary_slit.png", binary):
    start = pack(160, 0.5, radius=sizes, periodic=(True, True, False), chains=20)
    print(run := sample(start, sweeps=400_000, burn_in=400_000, frames=100))
    measure(run.frames, observables.density_profile(by_species=True)).plot().figure.savefig(name)
