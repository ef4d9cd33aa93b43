"""Which rule of event chains needs the fewest collisions: a table of docs/methods.md.

This takes about four minutes. It is a plain loop over all pairs of 256 spheres at fraction 0.45,
with no cell list, so it counts collisions and not seconds.
"""

import jax
import jax.numpy as jnp
import numpy as np
from answers import count_required_draws, list_peak_wavevectors
from harness import print_header, print_row

import packlab_jax as pj

N = 256
CHAINS = 8
SWEEPS = 60_000  # chains of events in each sweep
FREE_PATH = 2 / 3 / 8.38
MEAN_SPEED = (8 / np.pi) ** 0.5


def collide_straight(key, v, w, normal):
    """Each rule maps the velocities v and w of a colliding pair to their new ones."""
    return v, v


def collide_forward(key, v, w, normal):
    """The part along the normal is drawn anew, and the rest is reversed."""
    along = jnp.sqrt(jax.random.uniform(key))
    across = v - (v @ normal) * normal
    across *= jnp.sqrt((1 - along**2) / jnp.maximum(across @ across, 1e-12))
    return v, along * normal - across


def collide_newtonian(key, v, w, normal):
    impulse = ((v - w) @ normal) * normal
    return v - impulse, w + impulse


def draw_axis_directions(key):
    return jnp.eye(3)[jax.random.randint(key, N, 0, 3)]


def draw_unit_directions(key):
    v = jax.random.normal(key, (N, 3))
    return v / jnp.linalg.norm(v, axis=1, keepdims=True)


def draw_maxwell_velocities(key):
    return jax.random.normal(key, (N, 3)) / MEAN_SPEED


RULES = {  # the collision, how velocities are drawn, and after how many chains
    "Straight": (collide_straight, draw_axis_directions, 1),
    "Forward": (collide_forward, draw_unit_directions, 1),
    "Newtonian, new velocities each sweep": (collide_newtonian, draw_maxwell_velocities, CHAINS),
    "Newtonian, velocities kept": (collide_newtonian, draw_maxwell_velocities, 128 * CHAINS),
}


def simulate_rule(collide, draw, lifetime, start, side):
    """The traces of Z and of |ρ(k)|². Velocities are drawn again after `lifetime` chains."""
    k = list_peak_wavevectors(side)
    duration = FREE_PATH * N / CHAINS

    def advance_to_event(carry):
        key, i, remaining_time, x, v, virial = carry
        r = x - x[:, i, None]
        r = r - side * jnp.round(r / side)
        squared_speed = v[i] @ v[i]
        ahead = v[i] @ r
        discriminant = ahead**2 - squared_speed * ((r * r).sum(0) - 1)
        times = jnp.where(
            (ahead > 1e-6) & (discriminant > 0), ahead - jnp.sqrt(abs(discriminant)), 1e9
        )
        j = times.argmin()
        collision_time = jnp.maximum(times[j], 0) / squared_speed
        time = jnp.minimum(
            collision_time, jnp.minimum(remaining_time, 1.5 / jnp.sqrt(squared_speed))
        )
        is_collision = time == collision_time
        contact = r[:, j] - time * v[i]
        key, collision_key = jax.random.split(key)
        new_velocities = collide(collision_key, v[i], v[j], contact / jnp.linalg.norm(contact))
        virial += jnp.where(is_collision, contact @ v[i] / squared_speed, 0)
        x = x.at[:, i].set((x[:, i] + time * v[i]) % side)
        pair = jnp.stack([i, j])
        v = v.at[pair].set(jnp.where(is_collision, jnp.stack(new_velocities), v[pair]))
        return key, jnp.where(is_collision, j, i), remaining_time - time, x, v, virial

    def run_chain(carry, index):
        x, v = carry
        keys = jax.random.split(jax.random.fold_in(jax.random.key(0), index), 3)
        v = jax.lax.cond(index % lifetime == 0, draw, lambda _: v, keys[0])
        initial_carry = keys[1], jax.random.randint(keys[2], (), 0, N), duration, x, v, 0.0
        *_, x, v, virial = jax.lax.while_loop(
            lambda carry: carry[2] > 0, advance_to_event, initial_carry
        )
        return (x, v), 1 + virial / duration

    def run_sweep(carry, index):
        carry, z = jax.lax.scan(run_chain, carry, index * CHAINS + jnp.arange(CHAINS))
        return carry, (z.mean(), abs(jnp.exp(1j * k @ carry[0]).sum(1)) ** 2)

    z, waves = jax.lax.scan(run_sweep, (start.T, start), jnp.arange(SWEEPS))[1]
    return np.asarray(z, float)[None], np.asarray(waves, float).T


if __name__ == "__main__":
    fluid = pj.sample(pj.pack(N, 0.45, chains=1), 1, burn_in=5000, observables={}).final[0]
    print_header(
        "Rule", "Million collisions for Z to 0.1%", "τ of S(k), collisions per particle", "Z"
    )
    for name, rule in RULES.items():
        z, waves = simulate_rule(*rule, jnp.asarray(fluid.positions), fluid.box.lengths[0])
        needed = count_required_draws(z, waves)
        print_row(
            name,
            f"{needed['z_precision'] * N / 1e6:.1f}",
            f"{needed['relaxation']:.1f}",
            f"{z.mean():.3f}",
        )
