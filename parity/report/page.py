"""The report as one self-contained HTML page."""

import math
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from olmo_hybrid.parity.report.report import Report, library_versions

# The powers of ten that the chart and the heat map span.
_LOWEST, _HIGHEST = -8, 1


def render_page(report: Report) -> str:
    jinja = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    jinja.filters |= {"level": _level, "colour": _colour, "sci": "{:.1e}".format}
    template = jinja.from_string(
        (files(__package__) / "page.html.jinja").read_text(encoding="utf-8")
    )
    return template.render(
        report=report,
        checks=report.check_meanings,
        stages=[point for point in report.points if point.is_layer or point.layer is None],
        powers=range(_LOWEST, _HIGHEST + 1),
        versions=library_versions(),
    )


def _level(error: float) -> float:
    """From 0 to 1 on the log scale. NaN is at the top."""
    if not error < 10.0**_HIGHEST:
        return 1.0
    return (math.log10(max(error, 10.0**_LOWEST)) - _LOWEST) / (_HIGHEST - _LOWEST)


def _colour(error: float, tolerance: float) -> str:
    """Pale blues under the tolerance, and orange to dark red over it."""
    level, line = _level(error), _level(tolerance)
    if error < tolerance:
        return f"hsl(210 55% {97 - 27 * level / max(line, 0.01):.0f}%)"
    over = (level - line) / max(1 - line, 0.01)
    return f"hsl({32 - 32 * over:.0f} 90% {58 - 32 * over:.0f}%)"
