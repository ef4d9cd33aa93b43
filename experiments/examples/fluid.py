"""100 nm spheres at fraction 0.45: Z, and g(r) and S(k) beside Percus–Yevick theory."""

from packlab_jax import measure, observables, pack, sample, theory, ureg

run = sample(pack(500, 0.45, radius=50 * ureg.nm), sweeps=20_000, frames=100)
print(run)
py = theory.percus_yevick(0.45, radius=50 * ureg.nm)
g, s = observables.pair_correlation(), observables.structure_factor()
measure(run.frames, g).plot(theory=py.pair_correlation).figure.savefig("fluid_g.png")
measure(run.frames, s).plot(theory=py.structure_factor).figure.savefig("fluid_s.png")
