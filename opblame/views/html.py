"""One HTML file that needs nothing else: no script, font, image or style from outside."""

import math

from opblame import __version__
from opblame.ci.gate import Summary
from opblame.verifier.schema import measures
from opblame.verifier.schema.escaping import plain
from opblame.verifier.schema.report import Number, OpResult, Report
from opblame.views import wording

OPS_SHOWN = 500
"""For each target."""
STATUS_ORDER = ("guilty", "disputed", "not_checked", "downstream", "agrees")


def render_html(summary: Summary) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("opblame.views", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "share": _share}
    environment.globals["measures"] = measures
    template = environment.get_template("report.html")
    return template.render(summary=summary, wording=wording, ops_of=_ops_of, most=OPS_SHOWN, version=__version__)


def _printable(value: object) -> object:
    """Markup, which a macro returns, is a subclass of str and is left alone."""
    return plain(value) if type(value) is str else value


def _number(value: Number | None, digits: int = 3) -> str:
    return "" if value is None else f"{value:.{digits}g}" if isinstance(value, float) else str(value)


def _share(op: OpResult) -> float:
    """How much of its allowed error an op uses."""
    error = float(op.error or 0)
    return error / op.allowed if op.allowed and math.isfinite(error) else math.inf if error else 0


def _ops_of(report: Report, target: str) -> list[OpResult]:
    ops = [op for op in report.ops if op.target == target]
    return sorted(ops, key=lambda op: (STATUS_ORDER.index(op.status), -_share(op)))
