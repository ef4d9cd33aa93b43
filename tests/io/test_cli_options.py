"""The command line's file options, and its syntax for quantities."""

import re

import numpy as np
import pytest
from typer.testing import CliRunner

import packlab_jax as pj
from packlab_jax.cli import app, commands, options
from tests.io.samples import DATA_DIRECTORY


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("4", 4.0),
        *[(f"2e-6{unit}", 2e-6 / pj.ureg.nm**3) for unit in ("/nm^3", " / nm**3", " 1/nm³")],
        *[(f"2e-6{unit}", 2e-6 / pj.ureg.nm**3) for unit in (" nm^-3", "*nm**(-3)", " nm⁻³")],
        (".5/µm", 0.5 / pj.ureg.um),
    ],
)
def test_pressure_option_parses_one_number_and_one_unit(text, expected):
    assert options.parse_pressure(text) == expected


@pytest.mark.parametrize(
    ("arguments", "first_position", "box"),
    [
        ("spheres.csv --box open", [0, 2, 2], pj.Box.open([4, 4, 4])),
        ("spheres.csv --box open:8,8,8 --origin -4", [2, 4, 4], pj.Box.open([8, 8, 8])),
        (
            "spheres_rxyz.dat --format csv --columns r,x,y,z --box 8,8,8 --walls z"
            " --origin -3,-4,-4",
            [1, 4, 4],
            pj.Box([8, 8, 8], [True, True, False]),
        ),
        ("spheres.data --walls xy", [2, 4, 4], pj.Box([8, 8, 8], [False, False, True])),
    ],
)
def test_analyze_passes_file_options_to_read(monkeypatch, arguments, first_position, box):
    monkeypatch.chdir(DATA_DIRECTORY)
    analyzed = []
    monkeypatch.setattr(
        commands, "_format_analysis", lambda summary: analyzed.append(summary) or ""
    )
    assert CliRunner().invoke(app, f"analyze {arguments}").exit_code == 0
    [summary] = analyzed
    np.testing.assert_array_equal(summary.source.positions[0], first_position)
    assert (repr(summary.source.box), summary.origin["frames"]) == (repr(box), 1)


def test_analyze_applies_walls_before_wrapping(monkeypatch):
    monkeypatch.chdir(DATA_DIRECTORY)
    result = CliRunner().invoke(app, "analyze slit_ext.xyz --radius 0.5 --walls x")
    assert re.search("x runs from -3 to 3.*--origin", result.stderr)
