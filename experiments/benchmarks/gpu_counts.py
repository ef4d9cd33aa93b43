"""Compiles the GPU kernels for four cards, checks them, and counts their work. Prints Markdown.

It needs no GPU, times nothing, and exits with status 1 if a check fails. See `gpu_compiler.py` for
what to install.
"""

import gpu_compiler  # isort: skip (it configures JAX)

import collections
import functools
import json
import math
import multiprocessing
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
from harness import print_header, print_row
from jobs import FRACTION, STEP, make_equilibrium_fluid

import packlab_jax as pj
from packlab_jax.core.boundary import Boundary
from packlab_jax.core.cpu_count import count_workers
from packlab_jax.core.geometry import Metric, compute_separation, is_overlapping
from packlab_jax.packing import make_unchecked_state
from packlab_jax.xla.gpu.launch import launch_kernel
from packlab_jax.xla.gpu.threads import GpuKernel, load_element, store_element

SWEEP_COUNT = 10  # in a launch: the default interval

# Nominal rates of an H100: 132 multiprocessors at 1.98 GHz
INSTRUCTIONS_PER_SECOND = 132 * 128 * 1.98e9
BANK_CYCLES_PER_SECOND = 132 * 1.98e9
BYTES_PER_SECOND = 3.35e12

NO_KERNEL = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}
ONLY_INDEXING = NO_KERNEL | {"broadcast", "bitcast-convert", "iota", "reshape", "slice"}
INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*?)\)(.*)$", re.M)


def make_keys(chain_count):
    return jax.random.key_data(jax.random.split(jax.random.key(0), chain_count))


@functools.cache
def make_fluid(particle_count, chain_count):
    return jax.device_get(make_unchecked_state(make_equilibrium_fluid(particle_count, chain_count)))


def make_types(chain_count, particle_count):
    """The keys and states of a job, without values."""

    def resize_leaf(leaf):
        shape = [particle_count if size == 256 else size for size in leaf.shape[1:]]
        return jax.ShapeDtypeStruct((chain_count, *shape), leaf.dtype)

    return jax.tree.map(resize_leaf, (make_keys(1), make_fluid(256, 1)))


def run_equal_sweeps(keys, states):
    kernel = pj.metropolis(STEP).specialize_for_states(make_fluid(256, 1))
    return pj.run_chains(keys, kernel, states, SWEEP_COUNT)


def run_all_kernels(keys, states):
    """RSA uses the kernels of the swaps, and compression and the volume move that of Z."""
    kernel = pj.compose(pj.metropolis(STEP), pj.swap(), pj.volume_move(8.0))
    states = pj.run_chains(keys, kernel, states, 3)[0]
    z = pj.observables.compressibility_factor()
    g = pj.observables.pair_correlation(20, r_max=2.0)
    return states, z(states), g(states), pj.observables.bond_order()(states)


def count_fused_multiply_adds(card, predicate):
    """In the machine code of a kernel that only evaluates `predicate`."""

    def run_block(threads, inputs, results, _):
        metric, grid, contacts = inputs

        def evaluate_predicate(i):
            store_element(
                results,
                i,
                predicate(load_element(grid, i), load_element(grid, 0), contacts[i], metric),
            )

        threads.run_parallel(128, evaluate_predicate)

    def run(grid, contacts):
        inputs = Metric.from_lengths(contacts[:3], Boundary((True,) * 3)), grid, contacts
        return launch_kernel(
            GpuKernel("predicate", run_block, 128), inputs, jnp.zeros(128, jnp.int32)
        )

    arguments = np.zeros((3, 128), np.uint32), np.zeros(128, np.float32)
    [dump] = gpu_compiler.compile_for_card(card, run, *arguments)[1]
    return dump["sass_ctrl"].count("FFMA")


def compute_plain_overlap(a, b, contact, metric):
    return sum(x * x for x in compute_separation(a, b, metric)) < contact * contact


def compile_kernels(card):
    """Whether the card passes, and the cells of its row."""
    sizes = (32_768, 32), (4096, 256), (1024, 1000), (264, 4096), (1, 10**7)
    jobs = [(run_equal_sweeps, size) for size in sizes]
    jobs += [(run_all_kernels, (4096, 256)), (run_all_kernels, (1, 10**6))]
    reports = [
        dump["ptxas"]
        for function, size in jobs
        for dump in gpu_compiler.compile_for_card(card, function, *make_types(*size))[1]
    ]
    text = "".join(reports)
    [target] = set(re.findall(r"for '(sm_\w+)'", text))
    registers = max(map(int, re.findall(r"Used (\d+) registers", text)))
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", text)))
    fused, control = (
        count_fused_multiply_adds(card, f) for f in (is_overlapping, compute_plain_overlap)
    )
    cells = card.name, target, len(reports), registers, spilled, fused, control
    return spilled == 0 and fused == 0 and control > 0, list(map(str, cells))


def check_compilation():
    print_header(
        "Card",
        "Target",
        "Kernels compiled",
        "Most registers",
        "Bytes spilled",
        "Fused multiply-adds in the predicate",
        "... in plain arithmetic",
    )
    has_passed = True
    # A process keeps the target of the first kernel that it assembles.
    with multiprocessing.get_context("spawn").Pool(count_workers(), maxtasksperchild=1) as pool:
        for is_ok, cells in pool.imap(compile_kernels, gpu_compiler.CARDS):
            has_passed &= is_ok
            print_row(*cells)
    return has_passed


def compare_emulation(function, states):
    """Whether the compiled kernels give the CPU's result, and their counts."""
    keys = make_keys(len(states.valid))
    expected = jax.tree.leaves(function(keys, states))
    counts = collections.Counter()
    with gpu_compiler.emulate_h100(counts):
        actual = jax.tree.leaves(jax.block_until_ready(function(keys, states)))

    def is_close(a, b):  # sums of floats differ by their order
        return np.allclose(a, b, 1e-4, 1e-4) if a.dtype.kind == "f" else np.array_equal(a, b)

    return counts["instructions"] > 0 and all(map(is_close, actual, expected)), counts


def check_emulation():
    print_header("Emulated PTX", "Equals the CPU")
    mixture = {"packing_fraction": FRACTION, "radius": np.resize([0.5, 0.45], 6000), "chains": 1}
    slit = mixture | {"radius": mixture["radius"][:41], "chains": 5, "periodic": (True, False)}
    small = mixture | {"radius": mixture["radius"][:300], "chains": 3}

    def run_in_slit(keys, states):
        kernel = pj.compose(pj.metropolis([0.2, 30.0]), pj.swap(), pj.volume_move(3.0))
        return pj.run_chains(keys, kernel, states, 5)

    jobs = {
        "All kernels, 3 × 300 unequal spheres": (run_all_kernels, pj.pack(300, **small)),
        "All kernels, 1 × 6,000 unequal spheres": (run_all_kernels, pj.pack(6000, **mixture)),
        "All moves, 5 × 41 disks in a channel": (run_in_slit, pj.pack(41, dim=2, **slit)),
    }
    has_passed = True
    for name, (function, start) in jobs.items():
        is_equal, _ = compare_emulation(function, start.to_state())
        has_passed &= is_equal
        print_row(name, "yes" if is_equal else "NO")
    return has_passed


def parse_shape(shape):
    """The elements, and bytes per element, of each array in a shape such as (u32[8,3], pred[])."""
    found = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shape)
    return [
        (math.prod(map(int, re.findall(r"\d+", dims))), int(bits or 8) // 8) for bits, dims in found
    ]


def count_operations(program, name):
    """One for each element of each instruction's result, or of a reduction's input."""
    shapes = {line[0]: line[1] for line in program[name]}
    total = 0
    for _, shape, opcode, operands, _ in program[name]:
        inputs = [shapes[operand] for operand in re.findall(r"%([\w.-]+)", operands)]
        if opcode == "reduce":  # putting one entry in a sorted list of k takes 2k - 1
            total += parse_shape(inputs[0])[0][0] * (len(inputs) - 1)
        elif opcode == "scatter":
            total += parse_shape(inputs[-1])[0][0]
        elif opcode not in ONLY_INDEXING:
            total += parse_shape(shape)[0][0]
    return total


def count_program(program, name="ENTRY", repeats=1):
    """The kernels, bytes, host waits and XLA's own operations of one computation."""
    shapes = {line[0]: line[1] for line in program[name]}
    totals = collections.Counter()
    for _, shape, opcode, operands, rest in program[name]:
        parts = dict(re.findall(r"(\w+)=%([\w.-]+)", rest))
        if opcode == "while":
            known = json.loads(rest.split("backend_config=")[1]).get("known_trip_count")
            totals["waits"] += 0 if known else repeats
            totals += count_program(
                program, parts["body"], repeats * int(known["n"] if known else 1)
            )
        elif opcode not in NO_KERNEL:
            touched = [shape, *(shapes[x] for x in set(re.findall(r"%([\w.-]+)", operands)))]
            totals["bytes"] += repeats * sum(map(math.prod, parse_shape(" ".join(touched))))
            totals["kernels"] += repeats
            if "calls" in parts:
                totals["operations"] += repeats * count_operations(program, parts["calls"])
    return totals


def count_sweeps():
    print_header(
        "Chains × N",
        "Instructions per move",
        "Bank cycles per move",
        "Bytes per move",
        "Launches per sweep",
        "Host waits",
        "Limit by instructions",
        "Limit by banks",
        "Limit by memory",
    )
    has_passed = True
    # The last column is the system that is emulated; its counts per move hold for the larger one.
    for chain_count, particle_count, emulated in (
        (32_768, 32, (32, 32)),
        (4096, 256, (256, 4)),
        (1024, 1000, (1000, 2)),
        (264, 4096, (4096, 1)),
        (1, 10**6, (15_625, 1)),
    ):
        states = make_fluid(*emulated)
        is_equal, counts = compare_emulation(run_equal_sweeps, states)
        has_passed &= is_equal
        types = make_types(chain_count, particle_count)
        hlo, _ = gpu_compiler.compile_for_card(gpu_compiler.H100, run_equal_sweeps, *types)
        blocks = re.findall(r"^(?:(ENTRY) )?%(\S+) \(.*?\{\n(.*?)^\}", hlo, re.M | re.S)
        totals = count_program({entry or name: INSTRUCTION.findall(b) for entry, name, b in blocks})

        moves = SWEEP_COUNT * chain_count * particle_count
        emulated_moves = SWEEP_COUNT * states.radii.size
        instructions = 32 * counts["instructions"] / emulated_moves + totals["operations"] / moves
        bank_cycles = counts["bank_cycles"] / emulated_moves
        traffic = totals["bytes"] / moves
        print_row(
            f"{chain_count:,} × {particle_count:,}" + ("" if is_equal else " (WRONG CHAIN)"),
            f"{instructions:,.0f}",
            f"{bank_cycles:.1f}",
            f"{traffic:.0f}",
            f"{totals['kernels'] / SWEEP_COUNT:.1f}",
            str(totals["waits"]),
            f"{INSTRUCTIONS_PER_SECOND / instructions:.1e}",
            f"{BANK_CYCLES_PER_SECOND / bank_cycles:.1e}" if bank_cycles else "",
            f"{BYTES_PER_SECOND / traffic:.1e}",
        )
    return has_passed


if __name__ == "__main__":
    print(f"JAX {jax.__version__}")
    sys.exit(not all([check_emulation(), count_sweeps(), check_compilation()]))
