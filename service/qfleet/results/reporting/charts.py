"""Drawing a report's charts. Call these inside `style()`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from qfleet.results.reporting.variants import Summary, Variant, band, thin
from qfleet_core.spec import Array

COLOURS = ("#2563eb", "#ea580c", "#059669", "#c026d3", "#ca8a04", "#0891b2", "#dc2626", "#64748b")
_TIME_UNITS = ((3 * 86_400, 86_400, "days"), (3 * 3600, 3600, "hours"), (300, 60, "minutes"))
_STEPS = EngFormatter(sep="")
_LABEL_CHARACTERS = 28
_STYLE = {
    "text.parse_math": False,
    "font.size": 9.5,
    "text.color": "#1e293b",
    "axes.labelcolor": "#64748b",
    "axes.edgecolor": "#cbd5e1",
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 10.5,
    "axes.titlepad": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eef2f6",
    "xtick.color": "#64748b",
    "ytick.color": "#64748b",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "svg.hashsalt": "qfleet",
}


@dataclass(frozen=True)
class Plot:
    slug: str
    title: str
    metric: str
    against: Literal["env_steps", "train_seconds"]


PLOTS = (
    Plot("score-by-steps", "Evaluation score", "last_eval_score", "env_steps"),
    Plot("score-by-time", "Evaluation score", "last_eval_score", "train_seconds"),
    Plot("training-score", "Training score, exploring", "train_score", "env_steps"),
    Plot("throughput", "Env steps a second", "env_steps_per_second", "train_seconds"),
)


def style() -> AbstractContextManager[None]:
    return matplotlib.style.context(_STYLE, after_reset=True)


def colour(variant: Variant) -> str:
    return COLOURS[variant.index % len(COLOURS)]


def curves(plot: Plot, env_id: str, variants: Sequence[Variant]) -> Figure | None:
    """None if no run has anything to show."""
    drawn = [(v, found) for v in variants if (found := _curves_of(v, env_id, plot))]
    if not drawn:
        return None
    unit, x_label = 1, "env steps"
    if plot.against == "train_seconds":
        longest = max(x[-1] for _, found in drawn for x, _ in found)
        fitting = ((seconds, name) for least, seconds, name in _TIME_UNITS if longest >= least)
        unit, name = next(fitting, (1, "seconds"))
        x_label = f"{name} of training"
    figure = Figure(figsize=(5.6, 3.5), layout="constrained")
    axes = figure.add_subplot(title=f"{plot.title}: {_label(env_id)}", xlabel=x_label)
    for variant, found in drawn:
        _draw(axes, [(x / unit, y) for x, y in found], colour(variant))
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if plot.against == "env_steps":
        axes.xaxis.set_major_formatter(lambda x, _: _STEPS.format_eng(x).replace("G", "B"))
    if plot.metric == "env_steps_per_second":
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.yaxis.set_major_formatter("{x:,.10g}")
    figure.legend(
        [Line2D([], [], color=colour(variant), linewidth=2.2) for variant, _ in drawn],
        [f" {_label(variant.name)} ({len(found)})" for variant, found in drawn],
        loc="outside lower center",
        ncols=2 if any(len(variant.name) > 14 for variant, _ in drawn) else 3,
        handlelength=1.2,
        handletextpad=0.4,
    )
    return figure


def human_normalised(summaries: Sequence[Summary]) -> Figure:
    figure = Figure(figsize=(11.2, 1.0 + 0.4 * len(summaries)), layout="constrained")
    axes = figure.add_subplot(title="Interquartile mean of human-normalised scores")
    for row, summary in enumerate(summaries):
        shade = colour(summary.variant)
        if summary.interval:
            axes.hlines(row, *summary.interval, color=shade, alpha=0.3, linewidth=14)
        axes.plot(summary.value, row, "|", color=shade, markersize=14, markeredgewidth=3)
    for level in (0, 1):
        axes.axvline(level, color="#94a3b8", linewidth=1, linestyle=":")
    axes.set_yticks(range(len(summaries)), [_label(each.variant.name) for each in summaries])
    axes.set_ylim(len(summaries) - 0.4, -0.6)
    axes.grid(visible=False, axis="y")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _curves_of(variant: Variant, env_id: str, plot: Plot) -> list[tuple[Array, Array]]:
    series = (record.series[plot.metric] for record in variant.on(env_id))
    return [thin(getattr(s, plot.against), s.values) for s in series if len(s.values)]


def _draw(axes: Axes, found: Sequence[tuple[Array, Array]], shade: str) -> None:
    if len(found) > 1:
        for x, y in found:
            axes.plot(x, y, color=shade, alpha=0.3, linewidth=0.7, marker=".", ms=4, markevery=[-1])
    mean = band(found)
    if mean.ends is not None:
        axes.fill_between(mean.x, *mean.ends, color=shade, alpha=0.14, linewidth=0)
    whole = int((mean.x <= mean.complete_until).sum())
    dot = "o" if len(mean.x) == 1 else ""
    axes.plot(mean.x[:whole], mean.mean[:whole], color=shade, linewidth=2.2, marker=dot)
    held = slice(max(whole - 1, 0), None)
    axes.plot(mean.x[held], mean.mean[held], color=shade, linewidth=2.2, dashes=(2, 1), marker=dot)


def _label(text: str) -> str:
    """Short, and without the control characters that SVG cannot hold."""
    text = "".join(character if character.isprintable() else "?" for character in text)
    return text if len(text) <= _LABEL_CHARACTERS else f"…{text[1 - _LABEL_CHARACTERS :]}"
