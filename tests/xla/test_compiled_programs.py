"""Checks of optimized CPU programs for the patterns that make XLA's loops up to 20 times slower.

Such a pattern leaves every result correct, so no other test detects it. The patterns are listed in
docs/architecture.md, under "Keeping a CPU's loops fast". Nothing here is run or timed.
"""

import functools
import math
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import packlab_jax as pj
from packlab_jax.initializers import compress, rsa
from packlab_jax.neighbors.presets import TRIAL_TILE_SIZE
from packlab_jax.xla import scalar_loops
from packlab_jax.xla.scalar_loops import get_element, run_scalar_loop, set_element

PARTICLE_COUNT = 4096  # far more than the elements of any window that a loop reads
LARGE_PARTICLE_COUNT = 2**16  # XLA's thread pool takes only loops over large arrays
CHAIN_COUNT = 3
MAX_TEMPORARY_BYTES_PER_PARTICLE = 400  # a Metropolis sweep needs about 260
TABLE = jax.ShapeDtypeStruct((PARTICLE_COUNT,), np.uint32)

# The attribute with which XLA compiles a call, loops included, as one routine.
ROUTINE_TAG = 'inlineable="false",xla_cpu_small_call="true"'


class CompiledProgram(NamedTuple):
    computations: dict[str, list[str]]  # the lines of optimized HLO, by computation name
    temporary_bytes: int
    dispatched_loops: set[str]  # the names of the loops that are not compiled as one routine

    @classmethod
    def from_function(cls, function, *arguments):
        compiled = jax.jit(function).lower(*arguments).compile()
        matches = re.findall(r"(?ms)^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", compiled.as_text())
        computations = {name: text.splitlines() for name, text in matches}
        # HLO does not show them, but a serialized thunk has its instruction's and module's names.
        executable = compiled.runtime_executable().serialize()
        loop_names = re.findall(rb"(?s)(while[.\d]*)\x12.jit_", executable)
        temporary_bytes = compiled.memory_analysis().temp_size_in_bytes
        return cls(computations, temporary_bytes, {name.decode() for name in loop_names})

    def find_instructions(self, opcode):
        lines = (line for lines in self.computations.values() for line in lines)
        return [line for line in lines if f" {opcode}(" in line]

    def list_nested_instructions(self, instruction):
        """The instructions of all computations that `instruction` calls, at any depth."""
        nested = []
        for name in re.findall(r"%([\w.-]+)", instruction):
            for line in self.computations.get(name, []):
                nested += [line, *self.list_nested_instructions(line)]
        return nested

    def find_hot_loops(self):
        """The loops that iterate once for each particle, bin or event.

        The others, over chains or passes, contain the scalar loops that build a neighbor table.
        """
        hot_loops = [
            loop
            for loop in self.find_instructions("while")
            if not any(map(is_scalar_loop, self.list_nested_instructions(loop)))
        ]
        assert hot_loops, "the program has no loop, or the format of HLO has changed"
        return hot_loops

    def find_in_hot_loops(self, opcode):
        lines = (
            line for loop in self.find_hot_loops() for line in self.list_nested_instructions(loop)
        )
        return [line for line in lines if f" {opcode}(" in line]


def is_scalar_loop(instruction):
    return " while(" in instruction and bool(re.search(r'scalar_loop\)*/while"', instruction))


def count_result_elements(instruction):
    dimensions = re.search(r"= \(*\w+\[([\d,]*)\]", instruction)[1]
    return math.prod(int(size) for size in dimensions.split(",") if size)


def find_table_copies(program):
    copies = program.find_in_hot_loops("copy")
    return [copy for copy in copies if count_result_elements(copy) >= PARTICLE_COUNT]


def find_untagged_loops(program):
    tagged_calls = [call for call in program.find_instructions("call") if ROUTINE_TAG in call]
    tagged = {line for call in tagged_calls for line in program.list_nested_instructions(call)}
    return [loop for loop in program.find_hot_loops() if loop not in tagged]


def find_dispatched_loops(program, is_pair_sum=False):
    """The hot loops that XLA's runtime dispatches, except those over the images of a pair sum."""
    return [
        loop
        for loop in program.find_hot_loops()
        if re.search(r"%(\S+)", loop)[1] in program.dispatched_loops
        and (
            not is_pair_sum
            or not any(" while(" in line for line in program.list_nested_instructions(loop))
        )
    ]


def has_bounded_memory(program, chain_count=1):
    return program.temporary_bytes < MAX_TEMPORARY_BYTES_PER_PARTICLE * PARTICLE_COUNT * chain_count


def compute_z(key, state):
    return pj.observables.compressibility_factor()(state)


def run_compression_round(key, state):
    initial = compress.init_compression(state.grid)
    return compress.run_compression_round(initial, state.radii, state.lengths, state.boundary)


def run_deposition_round(key, state):
    initial = rsa.init_deposition(state.grid)
    return rsa.run_deposition_round(key, initial, state.radii, state.lengths, state.boundary)


# name: (function of a key and a state, number of chains). Radii are traced, so a sweep contains
# the programs for equal and for any radii.
CASES = {
    "metropolis": (pj.metropolis(0.1), 1),
    "metropolis under vmap": (jax.vmap(pj.metropolis(0.1)), CHAIN_COUNT),
    "swap": (pj.swap(), 1),
    "event chain": (pj.event_chain(0.1), 1),
    "pair sums": (compute_z, 1),
    "pair sums under vmap": (jax.vmap(compute_z), CHAIN_COUNT),
}
LARGE_CASES = {"compression": (run_compression_round, 1), "RSA": (run_deposition_round, 1)}


@functools.cache
def compile_case(name, particle_count=PARTICLE_COUNT):
    function, chain_count = (CASES | LARGE_CASES)[name]
    batch_shape = (chain_count,) if chain_count > 1 else ()
    state = jax.eval_shape(
        pj.make_state, np.zeros((particle_count, 3)), np.ones(particle_count), np.ones(3)
    )
    arguments = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((*batch_shape, *leaf.shape), leaf.dtype),
        (np.zeros(2, np.uint32), state),
    )
    return CompiledProgram.from_function(function, *arguments)


@pytest.mark.parametrize("name", CASES)
def test_compiled_program_copies_no_table_in_a_hot_loop(name):
    assert not find_table_copies(compile_case(name))


@pytest.mark.parametrize("name", CASES)
def test_compiled_program_has_no_gather_in_a_hot_loop(name):
    gathers = compile_case(name).find_in_hot_loops("gather")
    # Those that locate the blocks of a whole tile of trials at once are intended.
    assert all(count_result_elements(gather) > TRIAL_TILE_SIZE / 2 for gather in gathers)


@pytest.mark.parametrize("name", CASES)
def test_compiled_program_has_bounded_temporary_memory(name):
    _, chain_count = CASES[name]
    assert has_bounded_memory(compile_case(name), chain_count)


@pytest.mark.parametrize("name", CASES)
def test_compiled_program_has_its_hot_loops_in_a_tagged_call(name):
    assert not find_untagged_loops(compile_case(name))


needs_automatic_routines = pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="JAX 0.10 compiles every tagged call as one routine"
)


@needs_automatic_routines
@pytest.mark.parametrize("name", ["metropolis", "swap", "event chain", "pair sums", *LARGE_CASES])
def test_compiled_program_gives_no_hot_loop_to_the_thread_pool(name):
    program = compile_case(name, LARGE_PARTICLE_COUNT)
    assert not find_dispatched_loops(program, is_pair_sum=name in ("pair sums", "compression"))


# Negative controls: each check detects a program with the pattern that it looks for.


def count_values(values):
    def count_value(index, counts):
        value = get_element(values, index)
        return set_element(counts, value, get_element(counts, value) + 1)

    return run_scalar_loop(PARTICLE_COUNT, count_value, jnp.zeros_like(values))


def test_find_table_copies_detects_a_read_of_a_table_from_before_its_update():
    def overwrite(index, carry):
        table, total = carry
        updated = set_element(table, total % PARTICLE_COUNT, index)
        return updated, get_element(table, index) + get_element(updated, index)

    def run_loop(table):
        return run_scalar_loop(PARTICLE_COUNT, overwrite, (table, jnp.uint32(0)))

    assert find_table_copies(CompiledProgram.from_function(run_loop, TABLE))
    assert not find_table_copies(CompiledProgram.from_function(count_values, TABLE))


def test_find_in_hot_loops_detects_the_gathers_of_a_plain_vmap():
    tables = jax.ShapeDtypeStruct((CHAIN_COUNT, PARTICLE_COUNT), np.uint32)
    batched = CompiledProgram.from_function(jax.vmap(count_values), tables)
    sequential = CompiledProgram.from_function(functools.partial(lax.map, count_values), tables)
    assert batched.find_in_hot_loops("gather")
    assert not sequential.find_in_hot_loops("gather")


def test_has_bounded_memory_detects_an_array_of_all_pairs():
    def find_nearest_distances(coordinates):
        return jnp.sort(coordinates[:, None] - coordinates[None])[:, 1]

    assert not has_bounded_memory(CompiledProgram.from_function(find_nearest_distances, TABLE))


def test_find_untagged_loops_detects_a_loop_outside_map_chains_sequentially():
    assert find_untagged_loops(CompiledProgram.from_function(count_values, TABLE))


@needs_automatic_routines
def test_find_dispatched_loops_detects_independent_reads(monkeypatch):
    def compile_loop():
        def run_loop(table):
            def read_windows(_, start):  # XLA runs a body of few operations in sequence anyway
                reads = [(table, start + 8 * k, 4) for k in range(12)]
                return sum(scalar_loops.read_windows_sequentially(reads))[0]

            return run_scalar_loop(LARGE_PARTICLE_COUNT, read_windows, jnp.uint32(0))

        table = jax.ShapeDtypeStruct((LARGE_PARTICLE_COUNT,), np.uint32)
        return CompiledProgram.from_function(run_loop, table)

    assert not find_dispatched_loops(compile_loop())
    monkeypatch.setattr(scalar_loops, "add_data_dependency", lambda dependency, index: index)
    assert find_dispatched_loops(compile_loop())
