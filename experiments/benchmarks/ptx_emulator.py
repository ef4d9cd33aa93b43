"""Executes a kernel's PTX in NumPy, to check and count what was compiled without a GPU.

All threads of a launch advance together, and diverged ones reconverge in control-flow order. It
knows the instructions that the project's kernels use, and raises on any other, on an access out of
bounds, and on a barrier or shuffle that part of a warp misses. It models no timing and no race.
"""

import collections
import graphlib
import operator
import re
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csgraph

WARP_SIZE = 32
BANK_COUNT = 32
BUFFER_SHIFT = 40  # a global address is (buffer number + 1) << 40 | offset

TYPE = re.compile(r"pred|[bsuf](8|16|32|64)")
COLLECTIVE = {"bar", "barrier", "shfl"}
IGNORED = {"fence", "elect", "bar", "barrier"}
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
ELEMENTWISE = LOGIC | {
    "mov": lambda a: a,
    "cvta": lambda a: a,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a.astype(float) * b + c,
    "neg": operator.neg,
    "not": operator.invert,
    "abs": np.abs,
    "rem": np.fmod,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "min": np.fmin,
    "max": np.fmax,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "copysign": lambda a, b: np.copysign(b, a),
    "bfind": lambda a: np.frexp(a.astype(float))[1] - 1,
    "bfe": lambda a, start, size: a >> start & (1 << size) - 1,
    "shf": lambda low, high, shift: high << shift % 32 | low >> 32 - shift % 32,
}


class Instruction(NamedTuple):
    guard: str | None  # a predicate register, or its negation with "!"
    name: str
    modifiers: list[str]
    types: list[str]
    operands: list[str]


def parse_ptx(text):
    """The instructions of the one kernel, and the index of each label."""
    body = re.sub(r"//.*|^\s*\.(loc|reg|pragma|shared).*", "", text, flags=re.M)
    body = body[body.index("{", body.index(".entry")) + 1 :].split("\n}")[0]
    instructions = []
    labels = {}
    for label, guard, opcode, rest in re.findall(
        r"(\$\w+):|(?:@(!?%\w+)\s+)?([a-z][\w.:]*)\s*([^;]*);", body
    ):
        if label:
            labels[label] = len(instructions)
            continue
        name, *modifiers = opcode.split(".")
        types = list(filter(TYPE.fullmatch, modifiers))
        operands = re.findall(r"\{.*?\}|[^,\s]+", rest)
        instructions.append(Instruction(guard or None, name, modifiers, types, operands))
    return instructions, labels


def sort_by_control_flow(nodes, edges):
    """A topological order in which each loop is contiguous, and starts with its header."""
    inner = [(a, b) for a, b in edges if a in nodes and b in nodes]
    if not inner:
        return sorted(nodes)
    size = max(nodes) + 1
    graph = coo_array((np.ones(len(inner)), np.transpose(inner)), (size, size))
    component = csgraph.connected_components(graph, connection="strong")[1]
    members = collections.defaultdict(set)
    sorter = graphlib.TopologicalSorter()
    for node in nodes:
        members[component[node]].add(node)
        sorter.add(component[node])
    for a, b in inner:
        if component[a] != component[b]:
            sorter.add(component[b], component[a])
    order = []
    for group in map(members.get, sorter.static_order()):
        if len(group) == 1:
            order += group
            continue
        header = min(b for a, b in edges if b in group and a not in group)
        order += [header, *sort_by_control_flow(group - {header}, edges)]
    return order


def get_dtype(ptx_type):
    if ptx_type == "pred":
        return np.dtype(bool)
    kind = {"b": "u", "u": "u", "s": "i", "f": "f"}[ptx_type[0]]
    return np.dtype(f"{kind}{int(ptx_type[1:]) // 8}")


class Launch:
    """`buffers` are the kernel's parameters, and are updated in place."""

    def __init__(self, ptx, buffers, block_count, shared_bytes):
        self.instructions, self.labels = parse_ptx(ptx)
        block_size = int(re.search(r"\.maxntid (\d+)", ptx)[1])
        self.threads = np.arange(block_count * block_size)  # those of the current instruction
        self.blocks, local_indices = np.divmod(self.threads, block_size)
        self.registers = collections.defaultdict(lambda: np.zeros(len(self.blocks), np.uint64))
        self.registers["%tid.x"][:] = local_indices
        self.registers["%ctaid.x"][:] = self.blocks
        self.buffers = [buffer.reshape(-1).view(np.uint8) for buffer in buffers]
        self.shared_bytes = shared_bytes
        self.shared = np.random.default_rng(0).integers(0, 256, block_count * shared_bytes, "u1")
        self.counts = collections.Counter()

    def run(self):
        """Returns the counts of warp instructions, and of cycles of the shared-memory banks."""
        edges = [
            (index, target)
            for index in range(len(self.instructions))
            for target in self._get_successors(index)
        ]
        order = sort_by_control_flow(set(range(len(self.instructions))), edges)
        priority = {index: rank for rank, index in enumerate(order)}
        waiting = {0: self.threads}

        def is_collective(index):
            return self.instructions[index].name in COLLECTIVE

        with np.errstate(all="ignore"):
            while waiting:
                index = min(waiting, key=lambda index: (is_collective(index), priority[index]))
                for target, threads in self._run_instruction(index, waiting.pop(index)):
                    if target in waiting:
                        waiting[target] = np.union1d(waiting[target], threads)
                    elif len(threads):
                        waiting[target] = threads
        return self.counts

    def _get_successors(self, index):
        guard, name, _, _, operands = self.instructions[index]
        jumps = [self.labels[operands[0]]] if name == "bra" else []
        return jumps + [index + 1] * (guard is not None or name not in ("bra", "ret"))

    def _run_instruction(self, index, threads):
        instruction = self.instructions[index]
        warp_count = 1 + np.count_nonzero(np.diff(threads // WARP_SIZE))
        self.counts["instructions"] += warp_count
        if instruction.name in COLLECTIVE and len(threads) != warp_count * WARP_SIZE:
            raise RuntimeError(f"Part of a warp misses {instruction}.")
        self.threads = threads
        is_active = np.ones(len(threads), bool)
        if instruction.guard:
            is_active = self._read_operand(instruction.guard, "pred")
        skipped = index + 1, threads[~is_active]
        if instruction.name == "ret":
            return [skipped]
        if instruction.name == "bra":
            return [(self.labels[instruction.operands[0]], threads[is_active]), skipped]
        self.threads = threads[is_active]
        if instruction.name not in IGNORED and len(self.threads):
            self._execute_operation(instruction)
        return [(index + 1, threads)]

    def _read_operand(self, operand, ptx_type):
        if operand.startswith("!"):
            return ~self._read_operand(operand[1:], ptx_type)
        if operand.startswith("%"):
            bits = self.registers[operand][self.threads]
        else:
            literal = (
                "0" if "shmem" in operand else operand.replace("0f", "0x", operand[1:2] == "f")
            )
            bits = np.full(len(self.threads), int(literal.rstrip("U"), 0) % 2**64, np.uint64)
        dtype = get_dtype(ptx_type)
        return bits != 0 if ptx_type == "pred" else bits.astype(f"u{dtype.itemsize}").view(dtype)

    def _write_register(self, operand, values, ptx_type):
        values = values.astype(get_dtype(ptx_type))
        bits = values.view(np.uint32) if ptx_type == "f32" else values
        self.registers[operand][self.threads] = bits.astype(np.uint64)

    def _execute_operation(self, instruction):
        _, name, modifiers, types, operands = instruction
        if name in ("ld", "st", "atom"):
            return self._access_memory(instruction)
        target, *sources = operands
        result_type = types[0]
        values = [self._read_operand(source, types[-1]) for source in sources]
        if name == "setp":
            result = self._compare_operands(modifiers, values, sources)
            result_type = "pred"
        elif name == "selp":
            result = np.where(self._read_operand(sources[2], "pred"), *values[:2])
        elif name == "cvt" and "rzi" in modifiers:
            limits = np.iinfo(get_dtype(result_type))
            result = np.clip(np.nan_to_num(values[0].astype(float)), limits.min, limits.max)
        elif name == "cvt":
            result = values[0]
        elif name == "shfl":
            lanes = (self.threads ^ values[1] if "bfly" in modifiers else values[1]) % WARP_SIZE
            result = self.registers[sources[0]][self.threads // WARP_SIZE * WARP_SIZE + lanes]
        elif name in ("shl", "shr"):
            shift = np.minimum(self._read_operand(sources[1], "u32"), 64).astype(values[0].dtype)
            result = values[0] << shift if name == "shl" else values[0] >> shift
        elif "wide" in modifiers or "hi" in modifiers:
            result_type = f"{types[0][0]}{2 * int(types[0][1:])}"
            result = values[0].astype(get_dtype(result_type)) * values[1]
            result = result >> int(types[0][1:]) if "hi" in modifiers else result
            result = (
                result + self._read_operand(sources[2], result_type) if name == "mad" else result
            )
        elif "NaN" in modifiers:
            result = {"min": np.minimum, "max": np.maximum}[name](*values)
        else:
            result = ELEMENTWISE[name](*values)
        return self._write_register(target, result, result_type)

    def _compare_operands(self, modifiers, values, sources):
        a, b = values[:2]
        is_unordered = (a != a) | (b != b)
        if modifiers[0] in ("nan", "num"):
            result = is_unordered ^ (modifiers[0] == "num")
        else:
            result = np.where(
                is_unordered, len(modifiers[0]) > 2, COMPARISONS[modifiers[0][:2]](a, b)
            )
        return (
            LOGIC[modifiers[1]](result, self._read_operand(sources[2], "pred"))
            if sources[2:]
            else result
        )

    def _access_memory(self, instruction):
        _, name, modifiers, [ptx_type], operands = instruction
        address = operands[name != "st"].strip("[]")
        if modifiers[0].startswith("param"):
            pointer = int(address.rsplit("_", 1)[1]) + 1 << BUFFER_SHIFT
            return self._write_register(operands[0], np.full(len(self.threads), pointer), ptx_type)
        offsets = sum(self._read_operand(part, "s64") for part in address.split("+"))
        if "shared" in modifiers:
            memory = self.shared
            limit = self.shared_bytes
            base = self.blocks[self.threads] * self.shared_bytes
            self._count_bank_cycles(offsets)
        else:
            [number] = np.unique(offsets >> BUFFER_SHIFT)
            memory = self.buffers[number - 1]
            base = 0
            limit = len(memory)
            offsets = offsets - (number << BUFFER_SHIFT)
        dtype = get_dtype(ptx_type)
        if offsets.min() < 0 or offsets.max() >= limit or np.any(offsets % dtype.itemsize):
            raise RuntimeError(f"{instruction} is out of bounds or misaligned.")
        elements = memory[: len(memory) // dtype.itemsize * dtype.itemsize].view(dtype)
        indices = (base + offsets) // dtype.itemsize
        if name == "atom":
            return np.add.at(elements, indices, self._read_operand(operands[2], ptx_type))
        for k, register in enumerate(re.findall(r"[^{},\s]+", operands[name == "st"])):
            if name == "st":
                elements[indices + k] = self._read_operand(register, ptx_type)
            else:  # a vector load may cover padding that is never used
                self._write_register(register, elements.take(indices + k, mode="clip"), ptx_type)
        return None

    def _count_bank_cycles(self, offsets):
        """A warp's access takes as many cycles as the most distinct words in one bank."""
        warps = self.threads // WARP_SIZE
        distinct = np.unique(warps << 32 | offsets // 4)
        banks = ((distinct >> 32) - warps[0]) * BANK_COUNT + distinct % BANK_COUNT
        loads = np.bincount(banks, minlength=(warps[-1] - warps[0] + 1) * BANK_COUNT)
        self.counts["bank_cycles"] += loads.reshape(-1, BANK_COUNT).max(1).sum()
