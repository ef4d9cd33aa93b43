"""Command-line options that several commands share, and parsers for their values.

The library is imported only inside functions, so that `--help` does not load JAX.
"""

import contextlib
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

import packlab_jax as pj

if TYPE_CHECKING:
    from packlab_jax.io.frame import ReadOptions

Walls = Annotated[str | None, Option(help="Axes with hard walls, such as z or xy.")]
FileBoxOption = Annotated[
    str | None,
    Option("--box", help="For a file: sides such as 10,10,8, or open, or open:10,10,8."),
]
FileFormat = Annotated[
    str | None,
    Option("--format", help="A file's format, such as csv, dump or xyz.", show_default="its name"),
]
FileColumns = Annotated[
    str | None,
    Option("--columns", help="A file's columns, such as r,x,y,z.", show_default="its header"),
]
FileOrigin = Annotated[
    str | None,
    Option("--origin", help="The box's low corner in a file, such as -5,-5,0."),
]
FileUnit = Annotated[str | None, Option("--unit", help="The unit of a file's numbers, such as nm.")]
Progress = Annotated[bool, Option(help="Show a progress bar on standard error.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]

# One number and one unit. pint's own parser would multiply "50 70 nm", and drop the comma of "2,5".
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_SEPARATOR = r"\s*\*?|\s+1(?=\s*/)"  # as in "2 nm", "2*nm" or "2 1/nm"
_EXPONENT = r"\s*(?:\^|\*\*)\s*\(?-?\d\)?|⁻?[¹²³]"
_UNIT = rf"/?\s*[^\W\d¹²³]+(?:{_EXPONENT})?"
_QUANTITY = re.compile(rf"(?P<number>{_NUMBER})(?:{_SEPARATOR})\s*(?P<unit>{_UNIT})?")


def make_count_option(help: str, **settings: Any) -> Any:
    """Return an integer option that also accepts an exponent, as in 1e4."""
    return Option(help=help, parser=_parse_count, metavar="<int>", **settings)


def _parse_count(text: str | int) -> int:
    with contextlib.suppress(ValueError):
        if (number := float(text)).is_integer():
            return int(number)
    raise BadParameter(f"{text!r} is not a whole number, such as 10000 or 1e4.")


def parse_lengths(option: str, text: str | None) -> Any:
    """Parse the value of `option` as one length, or as a list if it has commas. None stays None."""
    if text is None:
        return None
    values = [_try_parse_quantity(part) for part in text.split(",")]
    if any(value is None for value in values):
        raise ValueError(
            f"{option} is {text!r}; give a number, or a length such as 50nm, or several with commas"
            " between them."
        )
    quantities = [value for value in values if not isinstance(value, float)]
    if 0 < len(quantities) < len(values):
        raise ValueError(
            f"{option} is {text!r}, which mixes plain numbers with lengths; give each its unit, and"
            " write decimals with a point."
        )
    if not all(quantity.check("[length]") for quantity in quantities):
        raise ValueError(f"{option} is {text!r}, whose unit is not a length.")
    return values if len(values) > 1 else values[0]


def parse_radii(text: str, particle_count: int) -> Any:
    """Parse `--radius` as one length, or as several that repeat over `particle_count` particles."""
    values = parse_lengths("--radius", text)
    if not isinstance(values, list):
        return values
    return [values[index % len(values)] for index in range(particle_count)]


def parse_pressure(text: str | None) -> Any:
    """Parse `--pressure` as P/kT, a plain number or a quantity. None stays None."""
    if text is None:
        return None
    if "," in text:
        raise ValueError(
            f"--pressure is {text!r}; give one value, with a decimal point and no comma."
        )
    value = _try_parse_quantity(text)
    if value is None:
        raise ValueError(
            f"--pressure is {text!r}; give a number, or P/kT with a unit, such as 2e-6/nm^3."
        )
    return value


def make_insertion_observables(text: str | None) -> dict[str, Any]:
    """Return one observable per radius in `--insert`, named by its radius if there are several."""
    radius_texts = [] if text is None else [part.strip() for part in text.split(",")]
    observables = {}
    for radius_text in radius_texts:
        suffix = f"_{radius_text}" if len(radius_texts) > 1 else ""
        radius = parse_lengths("--insert", radius_text)
        observables[f"chemical_potential{suffix}"] = pj.observables.chemical_potential(radius)
    return observables


def _try_parse_quantity(text: str) -> Any:
    """Return a float, or a quantity if `text` has a unit, or None if `text` is malformed."""
    match = _QUANTITY.fullmatch(text.strip())
    if match is None:
        return None
    number = float(match["number"])
    unit = match["unit"]
    if unit is None:
        return number
    try:
        return pj.ureg.Quantity(number, f"1{unit}" if unit.startswith("/") else unit)
    except Exception:  # pint's parser raises many types
        return None


def parse_frame_selection(text: str) -> int | slice:
    """Parse `--frame` as an index, "all", or a slice in Python's syntax."""
    if text == "all":
        return slice(None)
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    if not re.fullmatch(r"(-?\d+)?(:(-?\d+)?){1,2}", text):
        raise ValueError(f"--frame is {text!r}; give a number, all, or a range such as 10:20.")
    return slice(*(int(part) if part else None for part in text.split(":")))


def parse_read_options(parameters: Mapping[str, Any]) -> "ReadOptions":
    """Return the options of `read_packing`, from the parameters of a command that reads a file."""
    from packlab_jax.io.frame import ReadOptions

    return ReadOptions(
        format=parameters["file_format"],
        columns=parameters["columns"],
        radius=parse_lengths("--radius", parameters["radius"]),
        box=_parse_box(parameters["box"], parameters["walls"]),
        origin=parse_lengths("--origin", parameters["origin"]),
        unit=parameters["unit"],
        walls=parameters["walls"],
    )


def _parse_box(text: str | None, walls: str | None) -> "pj.Box | str | None":
    """Parse `--box` as box lengths, "open", or "open:" followed by box lengths."""
    from packlab_jax.io.boxes import parse_walls

    if text is None:
        return None
    prefix, _, lengths_text = text.partition(":")
    if prefix.strip().lower() != "open":
        return pj.Box(parse_lengths("--box", text), parse_walls(walls, dim=text.count(",") + 1))
    if walls is not None:
        raise ValueError(f"--walls is {walls!r}, but --box is {text!r}; an open box has no walls.")
    return pj.Box.open(parse_lengths("--box", lengths_text)) if lengths_text else "open"


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 digest of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
