"""Settings and fixtures for the tests, and for the examples in docstrings."""

import contextlib
import gc
import os
from pathlib import Path

import jax
import pytest
from _pytest import runner
from hypothesis import HealthCheck, settings
from jax._src import compiler

from tests import shape_checks
from tests.frame_stack import call_in_large_chunk
from tests.helpers import enable_optimizations

# The workers inherit these, and read them as they start.
# A second BLAS thread would escape its worker's cores, and spin on the other's between calls.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# The compiler allocates and frees without pause, so keep freed memory, and in huge pages.
MALLOC = {"hugetlb": 1, "top_pad": 2**26, "mmap_threshold": 2**25, "trim_threshold": 2**30}
os.environ.setdefault(
    "GLIBC_TUNABLES", ":".join(f"glibc.malloc.{k}={v}" for k, v in MALLOC.items())
)

if "PYTEST_XDIST_WORKER" in os.environ and hasattr(os, "sched_setaffinity"):
    # Each worker takes its own cores, or their thread pools fight over all of them.
    cores = sorted(os.sched_getaffinity(0))
    worker = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
    os.sched_setaffinity(0, cores[worker :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])] or cores)

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
# Tests run on one of four simulated devices, and on all under `jax.default_device(None)`.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_device", "cpu")
jax.config.update("jax_traceback_in_locations_limit", 0)  # only profilers read them

# Workers and later runs share compiled programs.
CACHE_DIRECTORY = os.environ.get("TEST_CACHE_DIRECTORY", Path(__file__).parent / ".jax_cache")
jax.config.update("jax_compilation_cache_dir", str(CACHE_DIRECTORY))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)

shape_checks.install_shape_checks("packlab_jax")

gc.set_threshold(100_000)  # tracing makes many objects, and little garbage

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Examples in docstrings are documentation, and run with the manual's."""
    for item in items:
        if isinstance(item, pytest.DoctestItem):
            item.add_marker(pytest.mark.long)
            item.add_marker(pytest.mark.newest_jax)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    return call_in_large_chunk(runner.pytest_runtest_protocol, item, nextitem)


def pytest_runtest_setup():
    """Spare the garbage collector from searching all that earlier tests left in JAX's caches."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module")
def quick_compiles():
    """For short runs that test how parts join. Tests of the engines keep the optimised code."""
    jax.config.update("jax_disable_most_optimizations", True)
    with pytest.MonkeyPatch.context() as patch:
        if jax.__version_info__ < (0, 11):
            _use_older_emitters(patch)
        yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def optimized_compiles():
    with enable_optimizations():
        yield


def _use_older_emitters(patch):
    """They compile in half the time. Once XLA has started, only this private hook reaches them."""
    original, flag = compiler.get_compile_options, "xla_cpu_use_fusion_emitters"

    def get_compile_options(*arguments, env_options_overrides=None, **others):
        overrides = {flag: False, **(env_options_overrides or {})}
        return original(*arguments, env_options_overrides=overrides, **others)

    patch.setattr(compiler, "get_compile_options", get_compile_options)
    patch.setenv("XLA_FLAGS", f"--{flag}=false")  # for child processes


@pytest.fixture
def full_disk():
    """`with full_disk(size):` makes the system refuse to write beyond that in any file."""
    resource = pytest.importorskip("resource")

    @contextlib.contextmanager
    def limit_file_size(size):
        original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, original_limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)

    return limit_file_size


@pytest.fixture(autouse=True)
def doctest_environment(request, doctest_namespace):
    """An example has the usual imports, and runs in an empty directory."""
    if isinstance(request.node, pytest.DoctestItem):
        import numpy as np

        import packlab_jax as pj

        doctest_namespace.update(jax=jax, jnp=jax.numpy, np=np, pj=pj)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
