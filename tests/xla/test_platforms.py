"""The programs that accelerators get: lowered for them, and then run on the CPU."""

import functools
import re

import jax
import numpy as np
import pytest
from jax import export

import packlab_jax as pj
from packlab_jax.initializers import compress, rsa
from packlab_jax.kernels.engines.selection import ENGINES
from packlab_jax.xla.platforms import assume_cpu_program
from tests.helpers import place_spheres

pytestmark = pytest.mark.usefixtures("quick_compiles")

KEYS = jax.random.key_data(jax.random.split(jax.random.key(3), 2))
SMALL_COUNT = 20
LARGE_COUNT = 200  # enough for the engines that use neighbor tables
PERIODIC = (True, True, True)
SLIT = (True, False, True)


@functools.cache
def make_fluid(n, periodic):
    """A stack of two equal chains."""
    radii = np.resize([0.5, 0.4], n)
    box_lengths = [1.3 * n ** (1 / 3)] * 3
    state = pj.make_state(place_spheres(radii, box_lengths, periodic), radii, box_lengths, periodic)
    return state.chains(None).chains(np.zeros(2, int))


def make_sweep_program(engine, n):
    def run_sweeps():
        kernel = pj.metropolis([0.2, 0.1], engine)
        final, _, _ = pj.run_chains(KEYS, kernel, make_fluid(n, PERIODIC), 3)
        return final.grid

    return run_sweeps


def run_rsa_rounds(key, state):
    deposit = rsa.init_deposition(state.grid)
    radii = -jax.numpy.sort(-state.radii)
    for _ in range(3):
        deposit = jax.jit(rsa.run_deposition_round, static_argnums=4)(
            key, deposit, radii, state.lengths, state.boundary
        )
    return deposit.grid


def compute_compression_velocity(state):
    initial = compress.init_compression(state.grid)
    return compress.run_compression_round(
        initial, 1.2 * state.radii, state.lengths, state.boundary
    ).velocity


def is_valid_when_scaled(scale):
    state = make_fluid(LARGE_COUNT, PERIODIC).chains(0)
    return pj.make_state(state.positions, scale * state.radii, state.lengths).valid


def make_observable_program(name):
    periodic = SLIT if name == "wall_pressure" else PERIODIC
    arguments = [0.1] if name == "insertion_probability" else []
    observe = getattr(pj.observables, name)(*arguments)
    return lambda: pj.run_chains(
        KEYS, pj.metropolis(0.1), make_fluid(SMALL_COUNT, periodic), 1, observe
    )[1]


PROGRAMS = {
    "sweeps of few particles": make_sweep_program("auto", SMALL_COUNT),
    "sweeps of many particles": make_sweep_program("auto", LARGE_COUNT),
    "RSA": lambda: jax.vmap(run_rsa_rounds)(KEYS, make_fluid(LARGE_COUNT, PERIODIC)),
    "compression": lambda: jax.vmap(compute_compression_velocity)(
        make_fluid(LARGE_COUNT, PERIODIC)
    ),
    "make_state": lambda: jax.vmap(is_valid_when_scaled)(np.float32([1, 1.1])),
    # The chemical potential reads the probability of insertion, and no state has one by itself.
    **{
        name: make_observable_program(name)
        for name in pj.observables.__all__
        if name != "chemical_potential"
    },
}


@pytest.fixture(autouse=True, scope="module")
def states_cached_outside_any_trace():
    make_fluid(SMALL_COUNT, PERIODIC)
    make_fluid(SMALL_COUNT, SLIT)
    make_fluid(LARGE_COUNT, PERIODIC)


def export_program(platform, program):
    unchecked = [export.DisabledSafetyCheck.platform()]
    return export.export(program, platforms=[platform], disabled_checks=unchecked)()


def has_scalar_loop(exported):
    return bool(re.search(r"scalar_loop\)*/while", exported.mlir_module()))


@pytest.mark.parametrize("name", PROGRAMS)
def test_accelerator_program_has_no_scalar_loop_and_equals_the_cpu_program(name):
    program = jax.jit(PROGRAMS[name])
    on_cpu = np.asarray(program())
    for_gpu = export_program("cuda", program)
    for_tpu = export_program("tpu", program)
    assert not has_scalar_loop(for_gpu)
    assert not has_scalar_loop(for_tpu)
    # A CPU can run the TPU's module, but not the GPU's cumulative sum.
    tolerance = 1e-5 * np.nanmax(abs(on_cpu)) if on_cpu.dtype == np.float32 else 0
    np.testing.assert_allclose(for_tpu.call(), on_cpu, rtol=0, atol=tolerance)


def test_has_scalar_loop_detects_the_cpu_programs():
    assert has_scalar_loop(export_program("cpu", jax.jit(PROGRAMS["compression"])))
    assert has_scalar_loop(
        export_program("cuda", jax.jit(make_sweep_program("cells", LARGE_COUNT)))
    )


@pytest.mark.parametrize("engine", ENGINES)
def test_engine_lowers_for_accelerators(engine):
    program = jax.jit(make_sweep_program(engine, LARGE_COUNT))
    assert export.export(program, platforms=["cuda", "tpu"])().out_avals[0].shape == (
        2,
        3,
        LARGE_COUNT,
    )


@pytest.mark.parametrize(
    ("radii", "box_lengths"),
    [
        ([0.5] * 2, [2.3, 2.6]),  # sums over images
        ([0.5] * 9, [14]),
        ([0.5] * 40, [8, 7, 1.6]),
        ([0.5, 0.5] * 20 + [0.2] * 160, [5.2] * 3),
    ],
)
def test_pair_sums_in_arrays_equal_those_in_scalar_loops(radii, box_lengths):
    positions = [
        place_spheres(radii, box_lengths, [True] * len(box_lengths), seed) for seed in range(8)
    ]
    states = pj.Packing(positions, radii, pj.Box(box_lengths)).to_state()
    z = pj.observables.compressibility_factor(width=0.5)
    with assume_cpu_program(False):
        in_arrays = z(states)
    assert np.ptp(in_arrays) > 0
    np.testing.assert_allclose(in_arrays, z(states), rtol=1e-4, atol=1e-4)
