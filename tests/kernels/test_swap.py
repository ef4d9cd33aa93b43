import jax
import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax.kernels.swap import draw_pairing
from tests.helpers import compute_min_clearance

pytestmark = pytest.mark.usefixtures("quick_compiles")


def run_reference_sweep(packing, radii, first_members, partners):
    """The site of each particle after its pair has tried to swap, by a float64 test of overlaps."""
    box = packing.box
    sites = np.arange(len(radii))
    for first in first_members[: len(radii) // 2]:
        pair = [first, partners[first]]
        trial = sites.copy()
        trial[pair] = trial[pair[::-1]]
        clearance = compute_min_clearance(
            packing.positions[trial], radii, box.lengths, box.periodic
        )
        if clearance >= 0 and np.ptp(radii[pair]):
            sites = trial
    return sites


@pytest.mark.parametrize(
    ("n", "packing_fraction", "periodic", "large_radii"),
    [
        (61, 0.42, (True, True, False), []),
        (60, 0.8, (True,), []),
        (120, 0.6, (True, False), [3, 3.1, 3.2, 3.3]),  # in a level of their own
    ],
)
def test_swap_matches_reference_loop_over_its_pairs(n, packing_fraction, periodic, large_radii):
    radii = np.random.default_rng(0).uniform(0.3, 0.6, n).round(2)
    radii[: len(large_radii)] = large_radii
    dim = len(periodic)
    packing = pj.pack(n, packing_fraction, radius=radii, dim=dim, periodic=periodic, chains=1)[0]
    state = packing.to_state()
    keys = jax.random.split(jax.random.key(0), 12)
    finals, info = jax.device_get(jax.jit(jax.vmap(pj.swap(), (0, None)))(keys, state))
    draw_pairings = jax.jit(jax.vmap(lambda key: draw_pairing(key, state.radii, True)))
    pairings = jax.device_get(draw_pairings(keys))

    assert 0.1 < info.accepted.sum() / info.attempted.sum() < 0.9
    for k, partners in enumerate(pairings.partners):
        np.testing.assert_array_equal(partners[partners], np.arange(n))
        sites = run_reference_sweep(packing, radii, pairings.first_members[k], partners)
        np.testing.assert_array_equal(finals.grid[k], np.asarray(state.grid)[:, sites])
        assert 2 * info.accepted[k] == np.count_nonzero(sites != np.arange(n))
    assert not np.any(finals.displacements)
