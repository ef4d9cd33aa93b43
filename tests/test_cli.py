"""The commands `run`, `resume` and `analyze`."""

import io
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from typer.testing import CliRunner

import packlab_jax as pj
from packlab_jax.cli import app, commands
from packlab_jax.cli.output_lock import lock_output_directory
from packlab_jax.generation import pack
from packlab_jax.rendering import text_tables
from packlab_jax.reporting import html_report
from packlab_jax.simulation.checkpoint import archive
from packlab_jax.simulation.execution import compiled_sampler
from tests.helpers import assert_same_run, compute_rods_z

RUN_RODS = "run --n 10 --dim 1 --packing-fraction 0.7 "


def invoke_cli(command, charset="utf-8"):
    return CliRunner(charset).invoke(app, shlex.split(command))


def test_run_json_prints_only_json_to_stdout():
    result = invoke_cli(RUN_RODS + "--radius 50nm --json")
    summary = json.loads(result.stdout)
    z = summary["estimates"]["Z"]
    assert z["verdict"] == "ok"
    assert abs(z["mean"] - compute_rods_z(10, 0.7)) < 4 * z["standard_error"]
    assert summary["length_unit"] == "nanometer"
    assert summary["lengths"] == [pytest.approx(1000 / 0.7)]
    assert "Sampling" in result.stderr


def test_run_starts_compiling_its_only_sampler_before_packing(monkeypatch):
    events = []
    compile_program = compiled_sampler._compile_program
    generate_packing = pack.generate_packing

    def record_compilation(*arguments):
        events.append(compile_program(*arguments))
        return events[-1]

    def record_packing(plan):
        events.append("pack")
        return generate_packing(plan)

    monkeypatch.setattr(compiled_sampler, "_compile_program", record_compilation)
    monkeypatch.setattr(pack, "generate_packing", record_packing)
    assert invoke_cli(RUN_RODS + "--radius 50nm --chains 3 --sweeps 10").exit_code == 0
    early_program, event, program = events
    assert event == "pack" and program is early_program


def test_run_with_all_moves_measures_each_chemical_potential(working_directory):
    """Rods between pistons: βP(⟨L⟩ - Σσ) = N + 1, and βμ_ex is about βPσ + ln Z."""
    moves = "--method event_chain --swaps --pressure 0.005/nm --insert 50nm,30nm"
    command = f"{RUN_RODS} --walls x --radius 50nm,30nm {moves} --chains 16 --sweeps 12000"
    summary = json.loads(invoke_cli(f"{command} --burn-in 640 --out a --json").stdout)
    small, large = (summary["estimates"][f"chemical_potential_{r}nm"] for r in (30, 50))
    error = np.hypot(small["standard_error"], large["standard_error"])
    assert abs(large["mean"] - small["mean"] - 0.005 * 40) < 4 * error < 0.05
    assert 0 < summary["swap_acceptance"] < 1 and 0 < summary["volume_acceptance"] < 1
    assert moves in summary["command"]
    assert np.ptp(pj.read("a/trajectory.gsd", frame=slice(None)).box.lengths.m) > 0


def test_run_json_has_null_for_unknown_values():
    result = invoke_cli(
        RUN_RODS + "--walls x --radius 1um --step-size 100nm --sweeps 1 --burn-in 0 --json"
    )
    summary = json.loads(result.stdout, parse_constant=pytest.fail)
    assert summary["step_size"] == pytest.approx(0.1)
    assert summary["estimates"]["wall_pressure"]["rhat"] is None


def test_run_prints_z_with_error_and_verdict():
    [row] = [
        line.split() for line in invoke_cli(RUN_RODS).stdout.splitlines() if line.startswith("  Z")
    ]
    assert (row[2], row[-1]) == ("±", "ok")
    assert abs(float(row[1]) - compute_rods_z(10, 0.7)) < 4 * float(row[3])


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """A temporary directory with bare.xyz. Figures are slow, so only tests/reporting draws them."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(html_report.html, "embed_figure", lambda draw: "")
    (tmp_path / "bare.xyz").write_text("2\n\nA 1 0 0\nB 3 0 0\n")
    return tmp_path


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        *[
            (RUN_RODS + options, options.split()[0].strip("-"))
            for options in ("--radius big", "--radius 3s", "--n 0", "--walls q", "--dim 4")
        ],
        (RUN_RODS + "--sweeps 0 --out a", "sweeps is 0"),
        (RUN_RODS + "--sweeps many", "--sweeps"),
        (RUN_RODS + "--sweeps 1.5", "'--sweeps': '1.5' is not a whole number"),
        (RUN_RODS + "--chains 1,000", "'--chains': '1,000' is not a whole number"),
        (RUN_RODS + "--radius '50 70 nm'", "--radius is '50 70 nm'"),
        (RUN_RODS + "--radius nm", "--radius is 'nm'"),
        (RUN_RODS + "--radius 0,5nm", "--radius is '0,5nm', which mixes"),
        (RUN_RODS + "--step-size '1 2'", "--step-size is '1 2'"),
        (RUN_RODS + "--pressure 2,5e-6/nm^3", "--pressure is '2,5e-6/nm^3'; give one value"),
        (
            RUN_RODS + "--pressure 1,5 --out a/b",
            "--pressure is '1,5'; give one value, with a decimal",
        ),
        (RUN_RODS + "--pressure '2 5/nm'", "--pressure is '2 5/nm'"),
        (RUN_RODS + "--origin 0", "--origin needs --start"),
        (RUN_RODS + "--format csv", "--format needs --start"),
        ("analyze bare.xyz --box '10 10 10'", "--box is '10 10 10'"),
        ("analyze bare.xyz --box open --walls x", "an open box has no walls"),
        ("analyze bare.xyz --format pdb", "format is 'pdb'; choose from"),
        ("run --start bare.xyz --box open --radius 1", "measured but not sampled"),
        ("resume absent", "no checkpoint"),
        (RUN_RODS + "--swepes 3", "--sweeps"),
        (RUN_RODS + "--out bare.xyz", "is a file"),
        (RUN_RODS + "--box 3", "--box needs --start"),
        (RUN_RODS + "--start bare.xyz", "--n cannot go with --start"),
        ("run --start bare.xyz --box 5 --radius 1.2", "overlap"),
        ("run --start bare.xyz --radius 1", "--box"),
        ("analyze bare.xyz --box 5", "--radius"),
        ("analyze bare.xyz --frame first", "--frame"),
        ("analyze absent.gsd", "absent.gsd: No such file"),
        ("analyze", "FILE"),
        ("resume .", "no checkpoint"),
        ("walk", "walk"),
    ],
)
def test_cli_reports_error_in_one_line(working_directory, command, cause):
    result = invoke_cli(command)
    assert (result.exit_code, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    assert cause in line
    assert os.listdir() == ["bare.xyz"]


def test_run_results_are_preserved_and_reproduced_by_recorded_command(working_directory):
    def read_output_files():
        return {path.name: path.read_bytes() for path in (working_directory / "a").iterdir()}

    printed = json.loads(invoke_cli(RUN_RODS + "--sweeps 500 --chains 4 --out a --json").stdout)
    first = read_output_files()
    assert json.loads(first["summary.json"]) == printed
    assert pj.read("a/trajectory.gsd", frame=slice(None)).shape == (1, 20)
    assert (
        json.loads(invoke_cli(printed["command"].partition(" ")[2] + " --json").stdout) == printed
    )

    assert "already holds results" in invoke_cli(RUN_RODS + "--out a").stderr
    (working_directory / "a/estimates.csv").unlink()
    assert json.loads(invoke_cli("resume a --json").stdout) == printed
    assert read_output_files() == first

    assert invoke_cli("resume a --extend 250").exit_code == 0
    longer = json.loads(read_output_files()["summary.json"])
    repeated = json.loads(invoke_cli(longer["command"].partition(" ")[2] + " --json").stdout)
    assert (longer["sweeps"], longer["estimates"]) == (750, repeated["estimates"])
    assert pj.read("a/trajectory.gsd", frame=slice(None)).shape == (1, 30)

    assert "checkpoint of a run" in invoke_cli("analyze a/final.gsd --out a").stderr
    (working_directory / "a/summary.json").write_text("{}")
    assert "not this run's" in invoke_cli("resume a").stderr
    assert read_output_files()["summary.json"] == b"{}"


@pytest.mark.parametrize("command", [RUN_RODS + "--out a", "resume a", "analyze bare.xyz --out a"])
def test_cli_rejects_locked_output_directory(working_directory, command):
    with lock_output_directory(working_directory / "a"):
        result = invoke_cli(command)
        assert os.listdir("a") == [".packlab-jax.lock"]
    assert result.exit_code == 2
    assert "Another command is writing to" in result.stderr
    assert os.listdir() == ["bare.xyz"]


def test_run_writes_results_before_printing(working_directory, monkeypatch):
    def close_pipe(text):
        raise OSError("The pipe is closed")

    command = RUN_RODS + "--sweeps 5e2 --chains 4 --out a"
    with monkeypatch.context() as patch:
        patch.setattr(commands, "_print_text", close_pipe)
        assert invoke_cli(command).exit_code == 1
    assert json.loads((working_directory / "a/summary.json").read_text())["sweeps"] == 500
    assert (working_directory / "a/report.html").exists()
    assert re.search(r"mean ± error .* tau \(sweeps\)", invoke_cli("resume a", "cp1252").stdout)


@pytest.mark.parametrize("charset", ["cp1252", "cp437", "ascii"])
def test_help_prints_in_any_encoding(charset):
    result = invoke_cli("run --help", charset)
    assert result.exit_code == 0
    assert "--pressure" in result.stdout


@pytest.mark.parametrize(
    ("encoding", "titles"),
    [("utf-8", "± τ µm³"), ("cp1252", "± tau µm³"), ("ascii", "+/- tau um^3")],
)
def test_table_uses_characters_that_stdout_encodes(monkeypatch, encoding, titles):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding))
    text = text_tables.format_rows([["±", "τ", "µm³"], ["1", "2", "3"]])
    header, _, row = text.encode(encoding).decode(encoding).strip("\n").splitlines()
    assert header.split() == titles.split()
    assert row.index("3") == header.index(titles.split()[-1])


def test_run_starts_from_file(working_directory):
    pj.write("rods.xyz", pj.pack(10, 0.7, dim=1, method="line", chains=1))
    z = json.loads(invoke_cli("run --start rods.xyz --json").stdout)["estimates"]["Z"]
    assert abs(z["mean"] - compute_rods_z(10, 0.7)) < 4 * z["standard_error"]


def test_analyze_reports_properties_curves_and_order_of_lattice(working_directory, quick_compiles):
    pj.write("a.gsd", pj.pack(36, np.pi / 16, dim=2, method="square", chains=1))
    summary = json.loads(invoke_cli("analyze a.gsd --cutoff 2.5 --json --out a").stdout)
    assert [summary[name] for name in ("frames", "n", "dim", "overlaps")] == [1, 36, 2, 0]
    assert summary["smallest_distance"] == pytest.approx(2)
    assert abs(summary["estimates"]["psi6"]["mean"]) < 1e-5
    g, s = (summary["curves"][name] for name in ("pair_correlation", "structure_factor"))
    assert g["x"][np.argmax(g["mean"])] == pytest.approx(2, abs=0.03)
    assert s["x"][np.nanargmax(np.array(s["mean"], float))] == pytest.approx(np.pi, abs=1e-4)
    assert (working_directory / "a/pair_correlation.csv").exists()
    assert "g(r) peaks at" in invoke_cli("analyze a.gsd --cutoff 2.5").stdout


# Saves a checkpoint after each chunk of 50 sweeps, and prints the compilation cache events.
FREQUENT_CHECKPOINT_SCRIPT = """
import os, signal, sys
from packlab_jax.cli import cache, main
signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs inherit it ignored
with cache.enable_compilation_cache():
    import jax
from packlab_jax.runtime import thread_pool
from packlab_jax.simulation.checkpoint import manager
manager.SAVE_INTERVAL_SECONDS = manager._MIN_RUN_TO_SAVE_RATIO = 0
thread_pool.ChunkSizer.record_chunk = lambda sizer, *_, **__: setattr(sizer, "chunk_size", 50)
jax.monitoring.register_event_listener(lambda event, **_: print(event, file=sys.stderr))
main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs signals, and XDG_CACHE_HOME")
@pytest.mark.long
def test_resume_after_signals_equals_uninterrupted_run(working_directory):
    def count_saved_sweeps():
        if not archive.has_archive(working_directory / "a"):
            return 0
        header, arrays = archive.load_archive(working_directory / "a")
        return 4 * header["sweeps_done"] + arrays.get("unfinished/sweeps", np.zeros(1)).sum()

    def run_until_signal(command, signal_number):
        before = count_saved_sweeps()
        environment = os.environ | {"XDG_CACHE_HOME": str(working_directory / "cache")}
        arguments = [
            sys.executable,
            "-c",
            FREQUENT_CHECKPOINT_SCRIPT,
            *command.split(),
            "--no-progress",
        ]
        with subprocess.Popen(
            arguments, env=environment, stderr=subprocess.PIPE, text=True
        ) as child:
            while child.poll() is None and count_saved_sweeps() == before:
                time.sleep(0.05)
            time.sleep(rng.uniform(0, 0.2))
            child.send_signal(signal_number)
            errors = child.communicate()[1]
        assert count_saved_sweeps() > before
        assert "Traceback" not in errors
        return child.returncode, "cache_misses" in errors, errors.splitlines()[-1]

    rng = np.random.default_rng(0)
    command = RUN_RODS + "--chains 4 --sweeps 200000 --out a"
    assert run_until_signal(command, signal.SIGKILL)[:2] == (-signal.SIGKILL, True)
    resume_hint = f"Interrupted. To resume: packlab-jax resume {working_directory / 'a'}"
    assert run_until_signal("resume a", signal.SIGINT) == (130, False, resume_hint)
    assert run_until_signal(command, signal.SIGTERM)[:2] == (143, False)
    assert invoke_cli("resume a").exit_code == 0
    assert_same_run(
        pj.resume("a"), pj.sample(pj.pack(10, 0.7, dim=1, chains=4), 200_000, frames=20)
    )


def test_pure_layer_imports_no_host_libraries_and_changes_no_setting():
    script = """
import sys, jax
before = dict(jax.config.values)
import packlab_jax as pj
pj.make_state, pj.metropolis, pj.run_chains, pj.stats, pj.observables, pj.estimate
assert not {"scipy.fft", "scipy.special"} & set(sys.modules)
pj.pebbles
assert not {"gsd", "jinja2", "matplotlib", "pint", "rich", "typer", "psutil"} & set(sys.modules)
pj.pack, pj.sample, pj.read
assert not {"matplotlib", "pint", "scipy.spatial"} & set(sys.modules)
assert all(jax.config.values[name] == value for name, value in before.items())
assert all(getattr(pj, name) is not None for name in pj.__all__)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
