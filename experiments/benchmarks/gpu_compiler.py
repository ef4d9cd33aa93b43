"""Compiling for NVIDIA cards without one, and running the compiled kernels in the emulator.

It needs `pip install 'jax[cuda13]>=0.12' nvidia-cuda-nvdisasm`, and must be imported before JAX.
"""

import atexit
import contextlib
import dataclasses
import functools
import importlib.util
import math
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

DUMP_DIRECTORY = Path(tempfile.mkdtemp())
atexit.register(shutil.rmtree, DUMP_DIRECTORY)
os.environ |= {f"MOSAIC_GPU_DUMP_{kind}": "1" for kind in ("PTX", "PTXAS", "SASS")}
os.environ["MOSAIC_GPU_DUMP_TO"] = str(DUMP_DIRECTORY)
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
from jax.experimental import topologies  # noqa: E402
from jax.experimental.mosaic.gpu import utils as mosaic_utils  # noqa: E402
from ptx_emulator import Launch  # noqa: E402

from packlab_jax.xla.gpu import cuda, launch, sizing  # noqa: E402
from packlab_jax.xla.gpu.selection import KernelOptions, assuming_kernels  # noqa: E402
from packlab_jax.xla.platforms import assume_cpu_program  # noqa: E402


@dataclasses.dataclass(frozen=True)
class Card:
    name: str  # in JAX's CUDA plugin
    architecture: tuple[int, int]
    shared_kilobytes: int  # for one block


H100 = Card("NVIDIA H100 80GB HBM3", (9, 0), 227)
CARDS = [
    Card("NVIDIA A100-SXM4-80GB", (8, 0), 163),
    Card("NVIDIA RTX A6000", (8, 6), 99),
    H100,
    Card("NVIDIA B200", (10, 0), 227),
]


@functools.cache
def get_device(card):
    """A device to compile for, from the description of the card inside JAX's CUDA plugin."""
    jax.devices()  # loads the plugin
    directory = Path(importlib.util.find_spec("jax_plugins.xla_cuda13").origin).parent
    plugin = next(directory.glob("*.so")).read_bytes()
    last_line = f'device_description_str: "{card.name}"\n'.encode()
    end = plugin.index(last_line) + len(last_line)
    config = plugin[plugin.rindex(b"gpu_device_info {", 0, end) : end].decode()
    topology = topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1")
    return topology.devices[0]


@contextlib.contextmanager
def assume_card(card):
    options = KernelOptions(shared_bytes=1024 * card.shared_kilobytes)
    with assuming_kernels(options), assume_cpu_program(False):
        yield


def compile_for_card(card, function, *arguments):
    """The optimized HLO, and for each of our kernels in it the text of its dumps, by suffix."""
    sharding = jax.sharding.make_single_device_sharding(get_device(card))
    types = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), arguments
    )
    existing = set(DUMP_DIRECTORY.glob("*.ptx"))
    with assume_card(card), mock.patch.object(mosaic_utils, "_infer_arch") as infer:
        infer.return_value = card.architecture
        lowered = jax.jit(lambda *arguments: function(*arguments)).lower(*types)
    hlo = lowered.compile({"xla_gpu_autotune_level": 0}).as_text()
    return hlo, [
        {
            suffix: path.with_suffix(f".{suffix}").read_text()
            for suffix in ("ptx", "ptxas", "sass_ctrl")
        }
        for path in sorted(set(DUMP_DIRECTORY.glob("*.ptx")) - existing)
    ]


@contextlib.contextmanager
def emulate_h100(counts):
    """On the CPU, each launch runs its PTX in the emulator, and adds to the `Counter` `counts`."""
    compiled = {}
    limit = 1024 * H100.shared_kilobytes

    def run_emulated(kernel, inputs, outputs, is_reversed):
        def run_body(threads, input_refs, output_refs, scratch):
            # A kernel's parameters are the refs that it uses, in order of first use.
            for ref in *input_refs, *output_refs:
                element = ref[(0,) * len(ref.shape)].astype(jnp.int32)
                cuda._emit_ptx("mov.u32 $0, $1;", element, is_volatile=True)
            kernel.body(threads, input_refs, output_refs, scratch)

        function = functools.partial(
            cuda.run_on_cuda, dataclasses.replace(kernel, body=run_body), shared_bytes=limit
        )
        hlo, dumps = compile_for_card(H100, function, inputs, outputs)
        kernel_hash = hlo.split("kernel_hash = ")[1].split(", module")[0]
        ptx = compiled.setdefault(kernel_hash, dumps)[0]["ptx"]  # a repeat is not dumped again
        total_count = len(outputs[0]) * kernel.block_count
        group_count = sizing.choose_group_count(kernel, total_count, limit)
        block_count = math.ceil(total_count / group_count)
        shared_bytes = sizing.count_shared_bytes(kernel.scratch, group_count)

        def emulate_kernel(*arrays):
            buffers = list(map(np.array, arrays))
            counts.update(Launch(ptx, buffers, block_count, shared_bytes).run())
            return buffers[len(inputs) :]

        types = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in outputs]
        return jax.pure_callback(emulate_kernel, types, *inputs, *outputs)

    with (
        assume_card(H100),
        mock.patch.object(launch, "run_serially", run_emulated),
        mock.patch.object(sizing, "_MULTIPROCESSOR_COUNT", 1),  # a few chains then share a block
    ):
        yield
