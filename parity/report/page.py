"""The report as one self-contained HTML page."""

import math
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from olmo_hybrid.parity.report.report import Report, library_versions

# The powers of ten that the chart and the heat map span.
_MIN_POWER = -8
_MAX_POWER = 1


def render_page(report: Report) -> str:
    """Return a report as HTML. Any text in the report is escaped."""
    jinja = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    jinja.filters |= {"log_scale": _log_scale, "color": _color, "sci": "{:.1e}".format}
    template = jinja.from_string(
        (files(__package__) / "page.html.jinja").read_text(encoding="utf-8")
    )
    return template.render(
        report=report,
        checks=report.check_meanings,
        stages=[point for point in report.points if point.is_layer or point.layer is None],
        powers=range(_MIN_POWER, _MAX_POWER + 1),
        versions=library_versions(),
    )


def _log_scale(error: float) -> float:
    """Return an error's position on the log scale, from 0 to 1. NaN is at the top."""
    if not error < 10.0**_MAX_POWER:
        return 1.0
    return (math.log10(max(error, 10.0**_MIN_POWER)) - _MIN_POWER) / (_MAX_POWER - _MIN_POWER)


def _color(error: float, tolerance: float) -> str:
    """Return a pale blue for an error under the tolerance, and orange to dark red otherwise."""
    level = _log_scale(error)
    limit = _log_scale(tolerance)
    if error < tolerance:
        return f"hsl(210 55% {97 - 27 * level / max(limit, 0.01):.0f}%)"
    excess = (level - limit) / max(1 - limit, 0.01)
    return f"hsl({32 - 32 * excess:.0f} 90% {58 - 32 * excess:.0f}%)"
