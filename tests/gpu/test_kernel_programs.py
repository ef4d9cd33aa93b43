"""Programs that use GPU kernels: each is lowered for CUDA, and run serially on the CPU."""

import contextlib
import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax.chains.run import advance_chain
from packlab_jax.initializers import compress, rsa
from packlab_jax.xla.gpu.cuda import transpose_bits
from packlab_jax.xla.gpu.selection import KernelOptions, assuming_kernels
from packlab_jax.xla.platforms import assume_cpu_program
from tests.helpers import place_spheres

pytestmark = pytest.mark.usefixtures("quick_compiles")

KEYS = jax.random.key_data(jax.random.split(jax.random.key(3), 2))
MEMORIES = {
    "shared": KernelOptions(is_reversed=True),
    "global": KernelOptions(shared_bytes=0, is_reversed=True),
}


@functools.cache
def make_states(particle_count=71, periodic=(True, True, True), lengths=(5.0, 5.2, 4.8)):
    radii = np.linspace(0.5, 0.35, particle_count)
    positions = [place_spheres(radii, lengths, periodic, seed) for seed in range(len(KEYS))]
    species = np.arange(particle_count) % 2
    return jax.device_get(
        pj.Packing(positions, radii, pj.Box(lengths, periodic), species).to_state()
    )


@contextlib.contextmanager
def use_kernels(memory):
    with assume_cpu_program(False), assuming_kernels(MEMORIES[memory]):
        yield


def run_moves(kernel, states):
    final, _, info = pj.run_chains(KEYS, kernel, states, 6)
    return final.grid, final.lengths, info


@jax.vmap
def run_rsa_round(state):
    deposit = rsa.init_deposition(state.grid)._replace(placed=jnp.int32(30))
    return rsa.run_deposition_round(KEYS[0], deposit, state.radii, state.lengths, state.boundary)


@jax.vmap
def run_compression_round(state):
    initial = compress.init_compression(state.grid)
    return compress.run_compression_round(
        initial, 1.2 * state.radii, state.lengths, state.boundary
    ).velocity


def differentiate_z(states):
    def compute_z(scale):
        scaled = pj.State(**vars(states) | {"radii": scale * states.radii})
        return pj.expectation(pj.observables.compressibility_factor(), scaled)

    return jax.grad(compute_z)(1.0)


SLIT = {"periodic": (True, False, True)}
NARROW = {"particle_count": 30, "lengths": (1.1, 6.0, 6.0)}  # pairs have several images
# name: (function of a stack of states, its system)
PROGRAMS = {
    "sweeps": (functools.partial(run_moves, pj.metropolis([0.2, 0.1])), SLIT),
    "swaps of an odd number": (functools.partial(run_moves, pj.swap()), SLIT),
    "swaps of an even number": (functools.partial(run_moves, pj.swap()), NARROW),
    "volume moves": (functools.partial(run_moves, pj.volume_move(30.0)), SLIT),
    "RSA": (run_rsa_round, SLIT),
    "compression": (run_compression_round, SLIT),
    "Z": (pj.observables.compressibility_factor(0.5), NARROW),
    "gradient of Z": (differentiate_z, {}),
    "g(r)": (pj.observables.pair_correlation(20, by_species=2), {}),
    "bond order": (pj.observables.bond_order(4, kind="averaged"), {}),
    "insertion": (pj.observables.insertion_probability(0.1), SLIT),
}
IN_GLOBAL_MEMORY = "swaps of an odd number", "RSA", "Z", "g(r)"
CASES = [(name, "shared") for name in PROGRAMS] + [(name, "global") for name in IN_GLOBAL_MEMORY]


def list_primitives(jaxpr):
    """The names of all primitives in the CUDA branches, outside the kernels."""
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        children = list(jax.extend.core.jaxprs_in_params(equation.params))
        is_by_platform = equation.params.get("branches_platforms") is not None
        for child in children[-1:] if is_by_platform else children:
            yield from list_primitives(child)


@functools.cache
def run_cpu_program(name):
    function, system = PROGRAMS[name]
    with assume_cpu_program(True):
        return jax.jit(function)(make_states(**system))


@pytest.mark.parametrize(("name", "memory"), CASES)
def test_kernel_program_lowers_for_cuda_and_equals_the_cpu_program(name, memory):
    function, system = PROGRAMS[name]
    states = make_states(**system)
    expected = run_cpu_program(name)
    with use_kernels(memory):
        traced = jax.jit(function).trace(states)
        module = traced.lower(lowering_platforms=("cuda",)).as_text(debug_info=True)
        actual = traced.lower().compile()(states)
    assert "mosaic_gpu" in module
    assert not re.search(r"scalar_loop\)*/while", module)
    assert "while" not in set(list_primitives(traced.jaxpr.jaxpr))  # it would wait for the host
    chex.assert_trees_all_equal_structs(actual, expected)
    for actual_leaf, expected_leaf in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        is_float = expected_leaf.dtype == np.float32
        tolerance = 1e-4 * np.abs(expected_leaf).max() if is_float else 0
        np.testing.assert_allclose(actual_leaf, expected_leaf, 0, tolerance, equal_nan=False)


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("lengths", [(20.0,), (5.0, 6.0)])
def test_kernels_of_rods_and_disks_lower_for_cuda(lengths, memory):
    states = make_states(10, (True,) * len(lengths), lengths)
    names = ["sweeps", "swaps of an even number", "compression", "Z", "g(r)"]
    names += ["bond order"] * (len(lengths) > 1)
    with use_kernels(memory):
        traced = jax.jit(lambda stack: [PROGRAMS[name][0](stack) for name in names]).trace(states)
        assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") >= 6


@pytest.mark.parametrize("memory", MEMORIES)
def test_equal_radii_kernel_lowers_for_cuda(memory):
    states = pj.pack(108, 0.5, method="fcc", chains=2).to_state()
    program = jax.jit(
        functools.partial(
            run_moves, pj.metropolis(0.1, "shared_memory").specialize_for_states(states)
        )
    )
    with use_kernels(memory):
        module = program.trace(states).lower(lowering_platforms=("cuda",)).as_text()
    assert module.count("@mosaic_gpu") == {"shared": 1, "global": 2}[memory]


def test_advance_chain_runs_traced_sweep_counts_in_blocks():
    def add_random_word(key, total):
        return total * 3 + jax.random.bits(key), 1

    def run_sweeps(sweep_count):
        return advance_chain(KEYS[0], add_random_word, jnp.uint32(0), jnp.int32(4), sweep_count)

    for sweep_count in 0, 7, 10, 23:
        with assume_cpu_program(False):
            assert jax.jit(run_sweeps)(sweep_count) == run_sweeps(sweep_count)
    with assume_cpu_program(False):
        assert "scan" in set(list_primitives(jax.make_jaxpr(run_sweeps)(23).jaxpr))


@pytest.mark.parametrize("particle_count", [71, 2**16])
def test_structure_factor_has_no_scatter_on_a_gpu(particle_count):
    """Its float additions would have no fixed order there. The larger system takes the FFT."""

    def resize_leaf(leaf):
        shape = [particle_count if size == 71 else size for size in leaf.shape]
        return jax.ShapeDtypeStruct(shape, leaf.dtype)

    states = jax.tree.map(resize_leaf, make_states())
    traced = jax.jit(pj.observables.structure_factor()).trace(states)
    on_cpu, on_gpu = (traced.lower(lowering_platforms=(p,)).as_text() for p in ("cpu", "cuda"))
    float_addition = re.compile(r'"stablehlo.scatter".*\n.*\n.*stablehlo.add.*f32')
    assert float_addition.search(on_cpu)
    assert not float_addition.search(on_gpu)


def test_transpose_bits_equals_the_matrix_transpose():
    lanes = np.arange(32, dtype=np.uint32)
    rows = np.random.default_rng(0).integers(2**32, size=32, dtype=np.uint32)
    columns = transpose_bits(
        rows,
        lanes,
        lambda bits, distance: bits[lanes ^ distance],
        lambda x, k: x << k | x >> 32 - k,
    )
    matrix = rows[:, None] >> lanes & 1
    np.testing.assert_array_equal(np.asarray(columns)[:, None] >> lanes & 1, matrix.T)
