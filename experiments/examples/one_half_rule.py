"""Error against acceptance, on the heliport and for hard particles. It needs five idle minutes.

The last line is the acceptance that `sample` tunes for: the one whose worst error is least.
"""

import sys
import timeit

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib import pyplot

import packlab_jax as pj
from packlab_jax import pebbles

N = 256
CHAINS = 64
SWEEPS = 12_000
INTERVAL = 5
# Dimension, packing fraction, and the step that is accepted about half the time.
SYSTEMS = {
    "spheres at 0.3": (3, 0.3, 0.17),
    "spheres at 0.45": (3, 0.45, 0.06),
    "disks at 0.6": (2, 0.6, 0.14),
}
TARGETS = np.arange(0.2, 0.61, 0.05)


def measure_heliport_error(step, trials=100_000, runs=4000):
    key = jax.random.key(0)
    keys = jax.random.split(key, 64)
    corner = jnp.ones((64, 2))
    info = pj.run_chains(keys, pebbles.heliport(step, moves=1000), corner, 100)[2]
    estimates = pebbles.markov_pi(key, trials, runs, step)
    return float(info.accepted.sum() / info.attempted.sum()), float(estimates.std() * trials**0.5)


def measure_particle_errors(fluid, step):
    """Acceptance, then two errors for equal computing time, up to constant factors.

    Z's follows from its autocorrelation time. Whatever waits for particles to travel has a time
    in proportion to 1/D, where D is the mean squared displacement per sweep.
    """
    z = {"Z": pj.observables.compressibility_factor()}
    run = pj.sample(fluid, SWEEPS, step_size=step, burn_in=0, interval=INTERVAL, observables=z)
    z_error = np.sqrt(run.estimates["Z"].tau * run.traces["Z"].var())
    errors = np.array([z_error, run.msd[:, -1].mean() ** -0.5])
    # A longer step reads more neighbours.
    durations = timeit.repeat(
        lambda: pj.sample(fluid, 1000, step_size=step, burn_in=0), number=1, repeat=3
    )
    return run.acceptance_rate, *(errors * np.sqrt(min(durations)))


figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 4.3), layout="constrained")
steps = [0.1, 0.2, 0.3, 0.5, 0.7, 0.86, 1, 1.2, 1.5, 2, 3, 4]
rates, errors = np.transpose([measure_heliport_error(step) for step in steps])
left.plot(rates, errors, "o-", label="heliport")
left.axhline(np.sqrt(np.pi * (4 - np.pi)), color="0.5", label="direct sampling")
left.set(xlabel="acceptance", ylabel="error in π × √trials", xlim=(0, 1), ylim=(0, 10))
left.legend()
print(f"heliport: least error {errors.min():.2f}, at acceptance {rates[errors.argmin()]:.2f}\n")

print(
    "| Error over its least, at acceptance",
    *(f"{target:.2f}" for target in TARGETS),
    sep=" | ",
    end=" |\n",
)
print("| --- " * (1 + len(TARGETS)) + "|")
worst = np.zeros(len(TARGETS))
for color, (name, (dim, fraction, reference_step)) in zip(
    ["C0", "C1", "C2"], SYSTEMS.items(), strict=True
):
    fluid = pj.sample(pj.pack(N, fraction, dim=dim, chains=CHAINS), 2000, observables={}).final
    rates, *curves = np.transpose(
        [measure_particle_errors(fluid, reference_step * f) for f in np.geomspace(4, 0.5, 10)]
    )
    for kind, style, errors in zip(["Z", "travel"], ["o-", "s--"], curves, strict=True):
        label = f"{kind}, {name}"
        relative = errors / errors.min()
        right.plot(rates, relative, style, color=color, markersize=3, label=label)
        at_targets = np.interp(TARGETS, rates, relative)
        worst = np.maximum(worst, at_targets)
        print(f"| {label}", *(f"{ratio:.2f}" for ratio in at_targets), sep=" | ", end=" |\n")
best = TARGETS[worst.argmin()]
right.axvline(best, color="0.5")
right.set(
    xlabel="acceptance",
    ylabel="error for equal time, over its least",
    xlim=(0, 1),
    ylim=(0.95, 2),
)
right.legend(fontsize="small", loc="upper right", framealpha=1)
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "one_half_rule.png", dpi=80)
print(f"\nBest for particles: {best:.2f}, where no error is over {worst.min():.2f} of its least")
