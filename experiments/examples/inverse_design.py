"""Recover the size ratio of a mixture of disks from its S(k), by gradient descent. Needs optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import packlab_jax as pj

N = 32
TRUE_RATIO = 0.75
FIRST_GUESS = 0.45
STEPS = 60
IS_SMALL = np.arange(N) % 2 == 1
STRUCTURE_FACTOR = pj.observables.structure_factor(9.0, bins=8)


def compute_structure_factor(ratio, key, equal_states):
    """From chains of `equal` disks, in which any smaller ones fit too."""
    radii = jnp.where(IS_SMALL[None], ratio * equal_states.radii, equal_states.radii)
    states = equal_states.with_radii(radii)
    keys = jax.random.split(key, 32)
    kernel = pj.compose(pj.metropolis(0.4), pj.swap())
    _, samples, _ = pj.run_chains(keys, kernel, states, 600, lambda state: state, interval=5)
    return pj.expectation(STRUCTURE_FACTOR, samples.chains(np.s_[:, 20:]))


def compute_loss(ratio, key, equal_states, target):
    return ((compute_structure_factor(ratio, key, equal_states) - target) ** 2).sum()


def optimize_ratio():
    target_key, *keys = jax.random.split(jax.random.key(0), STEPS + 1)
    equal_states = pj.pack(N, 0.55, dim=2, chains=32).to_state()
    target = compute_structure_factor(TRUE_RATIO, target_key, equal_states)
    gradient = jax.jit(jax.grad(compute_loss))
    optimizer = optax.adam(optax.cosine_decay_schedule(0.03, STEPS), b1=0.5)
    ratio = jnp.float32(FIRST_GUESS)
    optimizer_state = optimizer.init(ratio)
    for key in keys:
        update, optimizer_state = optimizer.update(
            gradient(ratio, key, equal_states, target), optimizer_state
        )
        ratio = jnp.clip(optax.apply_updates(ratio, update), 0.1, 0.999)
        yield float(ratio)


if __name__ == "__main__":
    for step, ratio in enumerate(optimize_ratio(), 1):
        print(f"step {step:2}: ratio {ratio:.3f}, for a true {TRUE_RATIO}")
