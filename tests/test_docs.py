"""Every block of code in the manual, and every example, is run."""

import inspect
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from matplotlib import pyplot

import packlab_jax as pj
from experiments.examples import inverse_design
from tests.helpers import compute_rods_z, compute_z_score

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
}
PICTURES = {
    "disks_1953": 1,
    "fluid": 2,
    "mixtures": 2,
    "one_half_rule": 1,
    "pebble_convergence": 1,
    "pebble_piles": 1,
    "slit": 2,
}


def get_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.S)


def run_examples(page):
    exec("\n".join(get_code_blocks(page, "python")), names := {})
    return names


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    pyplot.close("all")


@pytest.fixture
def shell(tmp_path_factory, monkeypatch):
    """Runs a script in this environment, and returns what it prints."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    Path("experiments").symlink_to(ROOT / "experiments")
    return lambda script: subprocess.check_output(["bash", "-ec", script], text=True, timeout=900)


def test_docs_have_no_untested_block_or_example():
    tests = Path(__file__).read_text(encoding="utf-8")
    for page, text in PAGES.items():
        assert set(re.findall(r"```(\w+)", text)) <= {"python", "sh"}
        assert "```" not in text or f'"{page}"' in tests
        assert "```sh" not in text or f'("{page}", "sh")' in tests
    examples = {path.stem for path in ROOT.glob("experiments/examples/*.py")}
    assert examples == {*PICTURES, "inverse_design", "many_hosts"}


def test_docs_links_resolve():
    for page, text in PAGES.items():
        directory = ROOT if page == "README.md" else ROOT / "docs"
        for target, anchor in re.findall(r"\]\(([^#)]*)#?([^)]*)\)", text):
            assert (directory / target).exists(), (page, target)
            titles = re.findall(r"^#+ (.*)", PAGES.get(Path(target).name or page, ""), re.M)
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert anchor in ["", *anchors], (page, anchor)


@pytest.mark.parametrize("name", pj.__all__)
def test_api_page_matches_signatures(name):
    value = getattr(pj, name)
    page = PAGES["api.md"]
    if inspect.isfunction(value) or name in ("Box", "Packing"):
        plain = [
            p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()
        ]
        assert f"`{name}{inspect.Signature(plain)}`" in page
    else:
        assert f"`{name}`" in page
    if inspect.ismodule(value):
        linked = PAGES[re.search(rf"`{name}` \| \[.*\]\((.*?\.md)", page)[1]]
        assert [member for member in getattr(value, "__all__", []) if member not in linked] == []


def test_ci_runs_readme_commands():
    """They make environments and run these tests, so no test can run them."""
    [commands] = get_code_blocks("README.md", "sh")
    script = (ROOT / ".ci/run").read_text(encoding="utf-8")
    for program, target in re.findall(r"^(\S+) (\S+)", commands, re.M):
        assert re.search(rf"^[^#\n]*{program} (\S+ )*{target} ", script, re.M), target


@pytest.mark.long
@pytest.mark.newest_jax
def test_readme_examples_run():
    names = run_examples("README.md")
    assert abs(compute_z_score(names["run"].estimates["Z"], 9.3826, 0.0012)) < 4
    assert len(pj.read("fluid.gsd", frame=slice(None))[0]) == 64


@pytest.mark.long
@pytest.mark.newest_jax
def test_guide_examples_run():
    names = run_examples("guide.md")
    assert np.bincount(names["binary"].species).tolist() == [50, 150]
    assert abs(compute_z_score(names["run"].estimates["close"], 1.25 * np.pi / (16 - np.pi))) < 4


@pytest.mark.long
@pytest.mark.newest_jax
def test_observables_page_examples_run():
    assert run_examples("observables.md")["g"].standard_error.shape == (2, 2, 60)


@pytest.mark.long
@pytest.mark.newest_jax
def test_shell_page_commands_run(shell):
    [commands] = get_code_blocks("shell.md", "sh")
    assert "chemical_potential_0.45" in shell(commands)
    assert pj.resume("fluid").sweeps == 10_000


@pytest.mark.long
@pytest.mark.newest_jax
def test_devices_page_commands_run_on_one_host(shell):
    by_hand, under_slurm = get_code_blocks("devices.md", "sh")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    first, second = by_hand.replace("node0:29500", address).splitlines()
    assert "32 chains" in shell(f"{first} & {second}; wait $!")
    task = "SLURM_JOB_ID=$$ SLURM_STEP_NODELIST=127.0.0.1 SLURM_NTASKS=1 SLURM_PROCID=0"
    assert "16 chains" in shell(f'srun() {{ {task} SLURM_LOCALID=0 "$@"; }}\n{under_slurm}')


@pytest.mark.long
@pytest.mark.newest_jax
@pytest.mark.parametrize(("name", "pictures"), PICTURES.items())
def test_example_scripts_save_figures(name, pictures, monkeypatch):
    """In full they take a quarter of an hour, so each run is cut short."""

    def sample_briefly(start, sweeps, sample=pj.sample, **settings):
        return sample(start, min(sweeps, 200), **settings | {"burn_in": 0})

    monkeypatch.setattr(pj, "sample", sample_briefly)
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(f"{ROOT}/experiments/examples/{name}.py")
    assert len(list(Path().glob("*.png"))) == pictures


def test_packlab_page_examples_run(quick_compiles):
    report = run_examples("packlab.md")["report"]
    assert len(report.block_means) == 16
    assert abs(report.mean) < 4 * report.standard_error


def test_pebbles_page_examples_run(quick_compiles):
    assert abs(compute_z_score(run_examples("pebbles.md")["quartic"], 0.25)) < 4


@pytest.mark.parametrize(
    ("page", "expected_files"),
    [
        ("checkpoints.md", {"rods"}),
        ("files.md", {"chain.gsd", "rods.csv.gz"}),
        ("results.md", {"results"}),
    ],
)
def test_page_examples_write_expected_files(quick_compiles, tmp_path, page, expected_files):
    run_examples(page)
    assert {path.name for path in tmp_path.iterdir()} == expected_files


@pytest.mark.long
@pytest.mark.newest_jax
def test_methods_page_examples_run():
    assert (
        abs(
            compute_z_score(
                run_examples("methods.md")["fixed"].estimates["Z"], compute_rods_z(12, 0.6)
            )
        )
        < 4
    )


@pytest.mark.long
@pytest.mark.newest_jax
def test_gradients_page_examples_run():
    slopes = np.asarray(run_examples("gradients.md")["slopes"])
    assert (slopes.mean(0) < -4 * slopes.std(0, ddof=1) / 4).all()


@pytest.mark.long
@pytest.mark.newest_jax
def test_inverse_design_recovers_size_ratio():
    with jax.numpy_dtype_promotion("standard"):  # Optax needs it
        *_, ratio = inverse_design.optimize_ratio()
    assert ratio == pytest.approx(inverse_design.TRUE_RATIO, abs=0.02)


def test_theory_page_examples_run(quick_compiles):
    assert run_examples("theory.md")["partials"].shape == (2, 2, 200)


@pytest.mark.long
@pytest.mark.newest_jax
def test_jax_page_examples_run_on_four_devices(quick_compiles):
    with jax.default_device(None):
        names = run_examples("jax.md")
    for fraction, pressure in zip(names["fractions"], names["pressures"], strict=True):
        assert abs(compute_z_score(pressure, compute_rods_z(10, float(fraction)))) < 4
    assert len(names["end"].grid.devices()) == 4
    assert names["history"].shape == (1000, 2, 2)
