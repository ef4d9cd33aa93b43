"""Self-contained HTML, in which all text is escaped and every figure is embedded."""

import base64
import io
import warnings
from collections.abc import Callable
from typing import Any

import jinja2

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("packlab_jax.rendering"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_FIGURE_STYLE: Any = {
    "svg.fonttype": "none",  # text stays text, in the browser's fonts
    "svg.hashsalt": "",  # reproducible element IDs
    "font.size": 9,
    "text.usetex": False,
}


def render_template(template: str, **values: Any) -> str:
    """Render the file `template` in `templates/`. A variable missing from `values` raises."""
    return _TEMPLATES.get_template(template).render(values)


def embed_figure(draw: Callable[..., Any]) -> str:
    """Return the figure that `draw(ax=...)` draws, as an SVG data URL. No window opens."""
    import matplotlib  # slow to import, and a notebook's table does not need it
    from matplotlib.figure import Figure

    svg = io.BytesIO()
    with matplotlib.rc_context(_FIGURE_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        figure = Figure((4.4, 3.2), layout="constrained")
        draw(ax=figure.add_subplot())
        figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
