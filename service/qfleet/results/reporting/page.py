"""Putting a report's page together."""

import base64
import io
import re
import warnings
from importlib.resources import files
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from qfleet.results import atari_scores
from qfleet.results.reporting import charts
from qfleet.results.reporting.variants import (
    Variant,
    atari_summary,
    differences,
    raw_summary,
    shared_folder,
)

_PNG_DPI = 160


def write_page(variants: list[Variant], out: Path, pngs: Path | None) -> None:
    for folder in filter(None, (out.parent, pngs)):
        folder.mkdir(parents=True, exist_ok=True)
    records = [record for variant in variants for record in variant.records]
    env_ids = list(dict.fromkeys(record.status.env_id for record in records))
    across_games = list(filter(None, map(atari_summary, variants)))

    with charts.style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables show such names in full
        sections = [
            {
                "env_id": env_id,
                "summaries": list(filter(None, (raw_summary(v, env_id) for v in variants))),
                "charts": [
                    (plot, _picture(figure, pngs, f"{stem}-{plot.slug}"))
                    for plot in charts.PLOTS
                    if (figure := charts.curves(plot, env_id, variants))
                ],
            }
            for env_id, stem in zip(env_ids, _file_stems(env_ids), strict=True)
        ]
        atari_chart = across_games and _picture(
            charts.human_normalised(across_games), pngs, "human-normalised"
        )

    templates = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    templates.filters.update(number=_number, duration=_duration, colour=charts.colour)
    template = templates.from_string((files(__package__) / "page.html").read_text("utf-8"))
    shared = shared_folder(records)
    configured = [variant for variant in variants if variant.settings]
    page = template.render(
        title=shared.rpartition("/")[2] or "Runs",
        prefix=f"{shared}/" if shared and len(records) > 1 else "",
        variants=variants,
        records=records,
        sections=sections,
        across_games=across_games,
        same_games=len({summary.games for summary in across_games}) == 1,
        atari_chart=atari_chart,
        atari_notes=sorted({r.reference.caveat or "" for r in records if r.reference}),
        off_the_scale=sorted({r.not_normalised for r in records if r.not_normalised}),
        atari_credit=atari_scores.CREDIT,
        configured=configured,
        differences=differences(configured),
    )
    out.write_text(page, encoding="utf-8", errors="replace")


def _file_stems(env_ids: list[str]) -> list[str]:
    stems = [re.sub(r"[^a-z0-9]+", "-", env_id.lower()).strip("-")[:80] for env_id in env_ids]
    return [stem if stems.count(stem) == 1 else f"{stem}-{i}" for i, stem in enumerate(stems, 1)]


def _picture(figure: Figure, pngs: Path | None, name: str) -> str:
    """The figure as a data URL."""
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    if pngs:
        figure.savefig(pngs / f"{name}.png", dpi=_PNG_DPI)
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _duration(seconds: float) -> str:
    for size, unit in ((86_400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.1f} s"
