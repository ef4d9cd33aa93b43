"""`sample(kernel=...)`. Limits are 4 standard errors."""

import dataclasses
import pickle
import re
import shutil
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax.kernels.base import Move
from packlab_jax.runtime import thread_pool
from packlab_jax.simulation import fingerprints
from packlab_jax.simulation.checkpoint import archive, manager
from packlab_jax.simulation.execution.chain_scheduler import ChainScheduler
from packlab_jax.simulation.moves import exact_sums
from packlab_jax.simulation.moves.registry import MOVE_TYPES
from packlab_jax.xla import platforms
from tests.helpers import assert_same_run, compute_mean_z_score, compute_rods_z, compute_z_score

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture(scope="module")
def rods():
    return pj.pack(10, 0.5, dim=1)


def select_state(condition, new, old):
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


def make_displace(step):
    def displace(key, state):
        index_key, move_key = jax.random.split(key)
        index = jax.random.randint(index_key, (), 0, len(state.radii))
        move = jax.random.uniform(move_key, state.lengths.shape, minval=-step, maxval=step)
        proposal = state.with_positions(state.positions.at[index].add(move))
        info = {"accepted": proposal.valid, "move": move, "large": 2**30, "negative": -3}
        return select_state(proposal.valid, proposal, state), info

    return displace


@pytest.mark.newest_jax
def test_documented_kernel_gives_exact_pressure_and_acceptance():
    page = (Path(__file__).parents[2] / "docs/jax.md").read_text(encoding="utf-8")
    [example] = re.findall(r"```python\n(def relocate.*?)```", page, re.S)
    exec(example, namespace := {"jax": jax, "jnp": jnp, "pj": pj})
    run = namespace["run"]
    assert abs(compute_z_score(run.estimates["Z"], compute_rods_z(10, 0.5))) < 4
    # The rod fits anywhere in its own two free gaps, and in what exceeds 1 of the other eight.
    # Ten free gaps share a length of 10, so each has mean 1 and mean excess (1 - 1/10)¹⁰.
    expected_rate = (2 + 8 * 0.9**10) / 20
    rates = run.kernel_info["relocate"]["accepted"] / run.sweeps
    assert abs(compute_mean_z_score(rates, expected_rate)) < 4


def test_kernel_of_built_in_moves_equals_its_shorthand():
    mixture = pj.pack(12, 0.6, radius=[0.5, 0.4] * 6, dim=1, chains=3)
    options = {"burn_in": 20, "frames": 2}
    shorthand = pj.sample(mixture, 50, step_size=0.25, swaps=True, pressure=1.5, **options)
    kernel = pj.compose(pj.metropolis([0.25, 0.25]), pj.swap(), pj.volume_move(1.5))
    run = pj.sample(mixture, 50, kernel=kernel, **options)
    assert_same_run(dataclasses.replace(run, step_size=0.25), shorthand)
    chex.assert_trees_all_equal(dict(run.kernel_info), dict(shorthand.kernel_info))
    assert list(run.kernel_info) == ["metropolis", "swap", "volume_move"]
    assert (run.kernel_info["volume_move"]["attempted"] == 50).all()


def test_kernel_resumes_extends_and_pickles_to_the_same_bits(rods, tmp_path, monkeypatch):
    kernel = pj.compose(pj.metropolis(0.3), make_displace(0.4))
    options = {"kernel": kernel, "burn_in": 20, "interval": 7, "observables": {}}
    copies = []

    def save_and_copy(directory, *content, save=archive.save_archive):
        save(directory, *content)
        copies.append(shutil.copytree(directory, tmp_path / str(len(copies))))

    with monkeypatch.context() as patch:
        patch.setattr(archive, "save_archive", save_and_copy)
        patch.setattr(manager, "SAVE_INTERVAL_SECONDS", 0)
        patch.setattr(manager, "_MIN_RUN_TO_SAVE_RATIO", 0)
        patch.setattr(thread_pool.ChunkSizer, "record_chunk", lambda *_: None)
        expected = pj.sample(rods[:3], 60, checkpoint=tmp_path / "run", **options)
    assert (expected.kernel_info["displace"]["large"] == 60 * 2**30).all()
    assert (expected.kernel_info["displace"]["negative"] == -180).all()
    assert expected.kernel_info["displace"]["move"].shape == (3, 1)

    interrupted = copies[len(copies) // 2]
    with pytest.raises(ValueError, match="kernel, which is not stored"):
        pj.resume(interrupted)
    with pytest.raises(ValueError, match="kernel differs"):
        pj.resume(interrupted, kernel=pj.metropolis(0.3))
    with pytest.raises(ValueError, match="its kernel differs"):
        pj.sample(rods[:3], 60, checkpoint=interrupted, **options | {"kernel": pj.metropolis(0.3)})
    other_kernel = pj.compose(pj.metropolis(0.3), make_displace(0.5))
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="something else"):
        patch.setattr(fingerprints, "_compute_software_digest", lambda _: "only values can tell")
        pj.sample(rods[:3], 60, checkpoint=interrupted, **options | {"kernel": other_kernel})

    unpickled = pickle.loads(pickle.dumps(pj.sample(rods[:3], 25, **options)))
    for run in (
        pj.resume(interrupted, kernel=kernel),
        pj.resume(tmp_path / "run"),
        unpickled.extend(35, kernel=kernel),
    ):
        assert_same_run(run, expected)
        chex.assert_trees_all_equal(dict(run.kernel_info), dict(expected.kernel_info))
    monkeypatch.setattr(platforms, "CPU_PLATFORM", "none")
    with jax.default_device(None):  # each with an accelerator's program
        on_four_devices = pj.sample(rods[:3], 60, **options)
    np.testing.assert_array_equal(on_four_devices.final.positions, expected.final.positions)


@pytest.mark.newest_jax
def test_kernel_without_built_in_move_gives_exact_pressure(rods):
    run = pj.sample(rods, 30_000, kernel=make_displace(1.0))
    assert abs(compute_z_score(run.estimates["Z"], compute_rods_z(10, 0.5))) < 4
    assert run.step_size is None and run.acceptance_rate is None
    assert "accepted" not in str(run)


def test_kernel_that_moves_one_particle_is_frozen(rods):
    def move_first(key, state):
        move = jax.random.uniform(key, minval=-0.5, maxval=0.5)
        proposal = state.with_positions(state.positions.at[0].add(move))
        return select_state(proposal.valid, proposal, state), None

    run = pj.sample(rods[0], 2000, kernel=move_first, burn_in=500)
    assert run.estimates["Z"].verdict.startswith("frozen: kernel never changed")
    assert not run.kernel_info


def test_kernel_that_keeps_expanding_the_box_is_drifting(rods):
    def expand(key, state):
        return dataclasses.replace(state, lengths=state.lengths * 1.00001), 1.0

    observables = {
        "x": lambda state: state.positions[0, 0] / state.lengths[0],
        "profile": pj.observables.density_profile(0, 4),
    }
    kernel = pj.compose(pj.metropolis(0.5), expand)
    run = pj.sample(rods, 1000, kernel=kernel, burn_in=500, observables=observables)
    assert run.estimates["x"].verdict.startswith("drifting: the volume has not settled")
    assert run.estimates["profile"].verdict.startswith("biased: kernel changed the box")
    np.testing.assert_allclose(run.final.box.lengths, 20 * 1.00001**1500, rtol=1e-3)
    assert run.kernel_info["expand"].tolist() == [1000] * 16


def test_kernel_that_reflects_a_glass_is_caged():
    def reflect(key, state):
        proposal = state.with_positions(-state.positions)
        return select_state(proposal.valid & jax.random.bernoulli(key), proposal, state), None

    glass = pj.pack(32, 0.58, radius=np.linspace(0.4, 0.6, 32), chains=4)
    kernel = pj.compose(pj.metropolis(0.02), reflect)
    run = pj.sample(glass, 200, kernel=kernel, burn_in=100, observables={"x": lambda s: s.radii[0]})
    assert run.estimates["x"].verdict.startswith("caged: kernel moves particles")


def test_kernel_that_later_invalidates_the_state_raises(rods):
    def shrink_rarely(key, state):
        factor = jnp.where(jax.random.bernoulli(key, 0.001), 0.5, 1.0)
        return state.with_radii(factor * state.radii), None

    with pytest.raises(ValueError, match=r"invalid state within the first .* radii or species"):
        pj.sample(rods, 2000, kernel=shrink_rarely, burn_in=0, observables={})


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"step_size": 0.1}, ValueError, "step_size=0.1 cannot be combined with kernel"),
        ({"method": "event_chain"}, ValueError, "method='event_chain' cannot"),
        ({"swaps": True}, ValueError, "swaps=True cannot"),
        ({"pressure": 1.0}, ValueError, "pressure=1.0 cannot"),
        ({"engine": "cells"}, ValueError, "engine='cells' cannot"),
        ({"kernel": pj.compose(pj.volume_move(1), pj.volume_move(2))}, ValueError, "pressures"),
        ({"kernel": pj.metropolis(1e9)}, ValueError, "step_size"),
        ({"kernel": lambda key, s: (s.with_radii(s.radii / 2), 0)}, ValueError, "trial calls"),
        ({"kernel": 3}, TypeError, "kernel is 3"),
        ({"kernel": pj.swap}, TypeError, "failed on a State"),
        ({"kernel": lambda key, state: state}, TypeError, r"-> \(state, info\)"),
        ({"kernel": lambda key, state: (state.chains(None), 0)}, TypeError, "changed the shapes"),
        ({"kernel": lambda key, state: (state, key)}, TypeError, "info is summed"),
    ],
)
def test_sample_rejects_kernel_before_any_sweep(rods, monkeypatch, changes, error, message):
    monkeypatch.setattr(ChainScheduler, "run_phase", lambda *_: pytest.fail("a sweep ran"))
    with pytest.raises(error, match=message):
        pj.sample(rods, 10, **{"kernel": pj.metropolis(0.1)} | changes)


def test_registry_has_every_built_in_move():
    assert set(MOVE_TYPES.values()) == set(Move.__subclasses__()) - {type(pj.compose(pj.swap()))}


def test_exact_sums_keep_float32_terms_that_plain_addition_loses():
    def add_term(total, term):
        return exact_sums.add_term(total, term), None

    terms = np.append(2.0**24, np.full(1001, 0.25)).astype(np.float32)
    total, _ = jax.lax.scan(add_term, jnp.zeros(2), terms)
    assert exact_sums.compute_totals(np.asarray(total)[None]) == 2**24 + 250.25
