"""Plain tables, as programs and spreadsheets save them."""

import csv

import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax import ureg
from packlab_jax.io.row_parser import CHUNK_ROWS
from tests.io.samples import (
    CENTERED_BOX,
    DATA_DIRECTORY,
    SIX_POSITIONS,
    SIX_RADII,
    assert_is_six_spheres,
)

SIX_ROWS = np.column_stack([SIX_POSITIONS, SIX_RADII])


def make_table(header, template="{x},{y},{z},{r}"):
    rows = [
        template.format(x=x, y=y, z=z, r=r, d=2 * r, i=index)
        for index, (x, y, z, r) in enumerate(SIX_ROWS.tolist())
    ]
    return "\n".join([header] * bool(header) + rows) + "\n"


SPACES = "{x} {y} {z} {r}"
TABLES = {
    "no header": make_table(""),
    "upper case": make_table("X,Y,Z,R"),
    "padding": make_table("x, y, z, radius", " {x} , {y}, {z}, {r} "),
    "qualified names": make_table("Position X,pos_y,zCoord,Particle Radius"),
    "ParaView": make_table('"Points:0","Points:1","Points:2","radius"'),
    "other order": make_table("r,z,y,x", "{r},{z},{y},{x}"),
    "diameter": make_table("x,y,z,Diameter", "{x},{y},{z},{d}"),
    "both sizes": make_table("x,y,z,d,r", "{x},{y},{z},{d},{r}"),
    "title": make_table("Six spheres, run 3\n\nx,y,z,r"),
    "title without header": make_table("Six spheres\n", SPACES),
    "prose about x and y": make_table("Centres x y z and then r of each sphere", SPACES),
    "comments": make_table("# made today\n% by hand\nx,y,z,r\n# rows follow"),
    "NumPy header": make_table("# r x y z", "{r} {x} {y} {z}"),
    "NumPy header above commas": make_table("# r x y z", "{r},{x},{y},{z}"),
    "labelled header": make_table("# columns: r x y z", "{r} {x} {y} {z}"),
    "number sign as a title": make_table("#,r,x,y,z", "{i},{r},{x},{y},{z}"),
    "count": make_table("6", SPACES),
    "inline comments": make_table("", SPACES + " # sphere {i}"),
    "decimal commas": make_table("x;y;z;r", "{x};{y};{z};{r}").replace(".", ","),
    "decimal commas, no header": make_table("", "{x};{y};{z};{r}").replace(".", ","),
    "decimal commas and tabs": make_table("", "{x}\t{y}\t{z}\t{r}").replace(".", ","),
    "quoted decimal commas": make_table("x,y,z,r", '"{x}","{y}","{z}","{r}"').replace(".", ","),
    "Excel's separator line": make_table("sep=;\nx;y;z;r", "{x};{y};{z};{r}"),
    "empty rows": make_table("x,y,z,r\n,,,", "{x},{y},{z},{r}\n,,,\n"),
    "empty columns": make_table("", ",{x},{y},{z},{r},,"),
    "trailing delimiter": make_table("x,y,z,r", "{x},{y},{z},{r},"),
    "pandas' index": make_table(",x,y,z,r", "{i},{x},{y},{z},{r}"),
    "pandas' index and spaces": make_table(" x y z r", "{i} " + SPACES),
    "pandas' column numbers": make_table(",0,1,2,3", "{i},{x},{y},{z},{r}"),
    "text columns": make_table("a\tb\tx\ty\tz\tr", "big one\t\t{x}\t{y}\t{z}\t{r}"),
    "colours": make_table("x,y,z,radius,r,g,b,hex", "{x},{y},{z},{r},1,0,0,#ff0000"),
    "empty type column": make_table("x,y,z,r,type", "{x},{y},{z},{r},"),
    "code fence": make_table("```\nx,y,z,r") + "```\n",
    "pixels": make_table("x (px),y (px),z (px),r (px)"),
    "one time": make_table("time,x,y,z,r", "12:00,{x},{y},{z},{r}"),
    "Fortran": make_table("", "{x:e} {y:e} {z:e} {r:e}").replace("e", "D"),
    "typographic minus": make_table("x,y,z,r").replace("-", "−"),
    "Windows": "\ufeff" + make_table("x,y,z,r").replace("\n", "\r\n").rstrip(),
}


@pytest.mark.parametrize("name", TABLES)
def test_read_table_accepts_variants(read_text, name):
    packing = read_text("a.csv", TABLES[name], **CENTERED_BOX)
    assert_is_six_spheres(packing)
    assert (packing.unit, packing.species.tolist()) == (None, [0, 0, 1, 1, 2, 2])


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("spheres.csv", None),
        ("spheres_xyzr.txt", None),
        ("spheres_rxyz.dat", "r x y z"),
        ("spheres_rxyz.dat", ["Radius", "x", "y", "z", "n", "_"]),
    ],
)
def test_read_table_opens_sample_files(name, columns):
    assert_is_six_spheres(pj.read(DATA_DIRECTORY / name, columns=columns, **CENTERED_BOX))


def test_read_table_columns_override_header(read_text):
    for header in "a,b,c,size", "x,y,z,r":
        table = make_table(header, "{d},{x},{y},{z}")
        assert_is_six_spheres(read_text("a.csv", table, columns="d,x,y,z", **CENTERED_BOX))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (make_table("", "{r} {x} {y} {z} 1.5 0"), "6 columns have no header.*columns="),
        (make_table("", "{x} {y}"), "2 columns have no header.*columns="),
        (make_table("", "{r} {x} {y} {z}"), "cannot be x y z radius.*columns="),
        ("0.5 1 1 7\n0.5 3 1 6\n0.5 1 3 7\n", "cannot be x y z radius"),
        (make_table("", "{i} {x} {y} {r}"), "may be x or an index.*columns="),
        (make_table("", "{x} {y} {z}"), "no sizes.*radius="),
        (",1,1,0.5\n" + make_table(""), "line 1: x is ''"),
        (make_table("", "{x},,{z},{r}"), "column 2 has no numbers.*columns="),
        (make_table("", "A {x} {y} {z}"), "column 1 has no numbers.*columns="),
        (make_table("a,b,c,e"), "line 1: 'a,b,c,e' may describe the columns.*columns="),
        (make_table("# the last is the diameter"), "line 1: .*may describe the columns"),
        (make_table("# order is r x y z here"), "line 1: .*may describe the columns"),
        (make_table("0,1,2,3"), "line 1: .*particle or pandas' column numbers"),
        (make_table("x,y,z,size"), "no sizes.*columns="),
        (make_table("x,z,r,a"), "no column is named y"),
        (make_table("x,y,x,r"), "2 columns are named x"),
        (make_table("x,y,z,r,d", "{x},{y},{z},{r},{r}"), "radius and diameter columns disagree"),
        (make_table("x,y,z,r (nm)"), "x in no unit.*radius in nm"),
        (make_table("x,y,z,r,time", "{x},{y},{z},{r},{i}"), "column time varies.*frame"),
        (make_table("7"), "line 1: the file claims 7 particles, but has 6 rows"),
        (make_table("x,y,z,r\nnm,nm,nm,nm"), "line 2: x is 'nm'"),
        (make_table("x,y,z,r\n1,2,3"), "line 2: expected 4 columns, but found 3"),
        (make_table("1,2.O,3.O,0.5"), "line 1: .*not a row of numbers"),
        (make_table("x,y,z,r") + "1,,3,0.5\n", "line 8: y is ''"),
        (make_table("x,y,z,r") + "#N/A,2,3,0.5\n", "line 8: x is '#N/A'"),
        (make_table("x,y,z,r") + "1,2,3,0,5\n", "line 8: expected 4 columns, but found 5"),
        ("x;y;z;r\n1.234;1,5;2,5;0,5\n", "line 2: x is '1.234'.*decimal mark ','"),
        ("x\ty\tz\tr\n1,234\t567\t12\t50\n", "'1,234' may mark decimals or thousands"),
        ("1 1 1 0.475000000\n3 3 3 0.4", "line 2: the last number looks truncated"),
        ("x,y,z,r\n", "no rows of numbers"),
        ("\n", "is empty"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_read_table_rejects_ambiguous_or_malformed_text(read_text, text, message):
    with pytest.raises(ValueError, match=f"a.txt.*{message}"):
        read_text("a.txt", text, **CENTERED_BOX)


def test_read_table_reports_line_number_beyond_first_chunk(read_text):
    table = "x,y,r\n" + "1,2,0.5\n\n" * CHUNK_ROWS + "1,two,0.5\n"
    with pytest.raises(ValueError, match=f"line {2 * CHUNK_ROWS + 2}: y is 'two'"):
        read_text("a.csv", table, box="open")


@pytest.mark.parametrize(
    ("name", "options", "error_type", "message"),
    [
        ("spheres.csv", {"columns": "r y z"}, ValueError, "lacks x"),
        ("spheres.csv", {"columns": 4}, TypeError, "columns is 4"),
        ("spheres.csv", {"columns": "id x y z r"}, ValueError, "5 names, but the rows have 4"),
        ("spheres.csv", {}, ValueError, 'no box.*box=.*box="open"'),
        ("tilted.gsd", {"columns": "x y z"}, ValueError, "gsd has a fixed layout"),
    ],
)
def test_read_table_rejects_invalid_arguments(name, options, error_type, message):
    with pytest.raises(error_type, match=message):
        pj.read(DATA_DIRECTORY / name, **options)


@pytest.mark.parametrize(
    "header",
    ["x (µm),y (µm),z (µm),r (nm)", "x_um,y_um,z_um,r_nm", "# x [um] y [um] z [um] r [nm]"],
)
def test_read_table_converts_lengths_to_unit_of_x(read_text, header):
    table = make_table(header, "{x},{y},{z},{r}e3")
    packing = read_text("a.csv", table, box=pj.Box([8, 8, 8] * ureg.um), origin=-4000 * ureg.nm)
    assert_is_six_spheres(packing)
    assert packing.unit == ureg.um


@pytest.mark.parametrize(
    ("types", "species"),
    [("0 3 0", [0, 3, 0]), ("1.0 10 2e0", [0, 2, 1]), ("b a b", [1, 0, 1]), ("7 7 7", [0, 0, 0])],
)
def test_read_table_takes_species_from_type_column(read_text, types, species):
    rows = [f"{2 * index},0.5, {name}\n" for index, name in enumerate(types.split())]
    assert read_text("a.csv", "x,r,Type\n" + "".join(rows), box="open").species.tolist() == species


def test_read_table_splits_frames_by_frame_column(read_text):
    table = "y,x,mass,frame\n1,2,9,10\n5,6,9,2\n3,4,9,10\n7,8,9,2\n"
    options = {"radius": 0.5, "box": pj.Box([9, 9])}
    assert read_text("a.csv", table, **options).positions.tolist() == [[2, 1], [4, 3]]
    both = read_text("a.csv", table, frame=slice(None), **options)
    assert both.positions.tolist() == [[[[6, 5], [8, 7]], [[2, 1], [4, 3]]]]


def test_read_npy_accepts_only_supported_layouts(tmp_path):
    path = tmp_path / "a.npy"
    for array, columns in [
        (SIX_ROWS, None),
        (np.asfortranarray(SIX_ROWS[:, ::-1], ">f4"), "r z y x"),
        (np.stack([SIX_ROWS + 1, SIX_ROWS]), None),
        (np.rec.fromarrays(SIX_ROWS.T[::-1], names="R,z,y,x"), None),
    ]:
        np.save(path, array)
        assert_is_six_spheres(pj.read(path, columns=columns, **CENTERED_BOX))
    for array, message in [
        (SIX_ROWS.T, "6 columns.*columns="),
        (SIX_RADII, r"shape \(6,\)"),
        (SIX_ROWS + 0j, "complex128"),
        (SIX_ROWS.astype(object), "not a .npy of numbers"),
    ]:
        np.save(path, array)
        with pytest.raises(ValueError, match=message):
            pj.read(path, **CENTERED_BOX)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".txt", ".dat", ".pos", ".npy"])
def test_write_table_is_readable_by_csv_and_numpy(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    box = CENTERED_BOX["box"]
    pj.write(path, pj.Packing(SIX_POSITIONS + 4, SIX_RADII, box))
    assert_is_six_spheres(pj.read(path, box=box))
    if suffix in (".csv", ".tsv"):
        dialect = "excel" if suffix == ".csv" else "excel-tab"
        header, *rows = csv.reader(path.read_text().splitlines(), dialect)
        assert header == ["x", "y", "z", "radius"]
    else:
        rows = np.load(path) if suffix == ".npy" else np.loadtxt(path)
    np.testing.assert_array_equal(np.array(rows, float), SIX_ROWS + np.array([[4, 4, 4, 0]]))


def test_write_csv_round_trips_frames_species_and_unit(tmp_path):
    positions = np.arange(8.0).reshape(1, 2, 2, 2) / 3 * ureg.nm
    box = pj.Box([9, 9] * ureg.nm)
    path = tmp_path / "a.csv"
    pj.write(path, pj.Packing(positions, 0.1 * ureg.nm, box, [4, 0]))
    packing = pj.read(path, frame=slice(None), box=box)
    np.testing.assert_array_equal(packing.positions.m, positions.m)
    assert (packing.unit, packing.species.tolist()) == (ureg.nm, [4, 0])
