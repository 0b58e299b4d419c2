"""Showing a status to a person: live on a terminal, and as plain lines anywhere else."""

from datetime import timedelta

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from qfleet.runs.status import Status

_LINE_EVERY_SECONDS = 5.0
_FIRST_ADVICE_SECONDS, _ADVICE_EVERY_SECONDS = 15.0, 120.0


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _gpu(s: Status) -> str:
    parts = [] if s.gpu_busy is None else [f"{s.gpu_busy:.0%} busy"]
    if s.gpu_used_bytes and s.gpu_total_bytes:
        parts.append(f"{s.gpu_used_bytes / 1e9:.1f} of {s.gpu_total_bytes / 1e9:.1f} GB")
    return ", ".join(parts)


def rows(status: Status) -> list[tuple[str, str]]:
    s, n, age = status, _number, status.checkpoint_age_seconds
    capped = f" ({s.last_eval_capped} episodes capped)" if s.last_eval_capped else ""
    silent = f", and {s.actors_silent} silent" * bool(s.actors_silent)
    fresh = "" if s.fresh_score is None else f" ({n(s.fresh_score)} on fresh episodes)"
    busy = (
        f"learner {s.learner_busy:.0%} busy, actors {s.actors_busy:.0%}, replay {s.replay_busy:.0%}"
    )
    return [
        ("run", f"{s.run} ({s.env_id})"),
        ("state", s.state + (f": {s.reason}" if s.reason else "")),
        *([("waiting for", s.waiting_for)] if s.waiting_for else []),
        ("time", _clock(s.train_seconds)),
        ("env steps", f"{s.env_steps:,} ({s.env_steps_per_second:,.0f}/s)"),
        ("actors", f"{s.actors} of {s.actors_wanted}{silent}" + f". {s.missing}" * bool(s.missing)),
        ("updates", f"{s.updates:,} ({s.samples_per_second:,.0f} samples/s on {s.device or '-'})"),
        ("evaluation", f"best {n(s.eval_score)}{fresh}, latest {n(s.last_eval_score)}{capped}"),
        ("training", f"score {n(s.train_score)}, exploration {n(s.exploration)}"),
        ("learning", f"loss {n(s.loss)}, Q {n(s.q_mean)}"),
        ("replay", f"{s.replay_size:,} transitions in {s.replay_bytes / 1e6:,.1f} MB"),
        ("bottleneck", f"{s.bottleneck} ({busy})" if s.bottleneck else "-"),
        *([("advice", s.advice)] if s.advice else []),
        *([("GPU", gpu)] if (gpu := _gpu(s)) else []),
        *([] if s.dollars is None else [("cost", f"${s.dollars:,.2f}")]),
        ("checkpoint", "-" if age is None else f"{age:,.0f} s old"),
        ("metrics", s.metrics_url or "-"),
    ]


def table(status: Status) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in rows(status):
        grid.add_row(label, Text(value))
    return grid


def line(status: Status) -> str:
    s = status
    return (
        f"{_clock(s.train_seconds)}  steps {s.env_steps:,} ({s.env_steps_per_second:,.0f}/s)  "
        f"updates {s.updates:,}  loss {_number(s.loss)}  train {_number(s.train_score)}  "
        f"eval {_number(s.last_eval_score)}  best {_number(s.eval_score)}"
        + ("" if s.dollars is None else f"  ${s.dollars:,.2f}")
        + (f"  waiting for {s.waiting_for}" if s.waiting_for else "")
    )


class Display:
    """Writes to standard error."""

    def __init__(self) -> None:
        self._console = console = Console(stderr=True, highlight=False, markup=False)
        self._live = Live(
            console=console, auto_refresh=False, transient=True, redirect_stdout=False
        )
        self._next_line_seconds: float | None = None
        self._next_advice_seconds = 0.0

    def show(self, status: Status) -> None:
        if self._console.is_interactive:
            parts: list[RenderableType] = [table(status)]
            if status.progress is not None:
                parts.append(ProgressBar(total=1, completed=status.progress, width=60))
            self._live.start()
            self._live.update(Group(*parts), refresh=True)
        elif self._next_line_seconds is None:
            metrics = f", metrics at {status.metrics_url}" if status.metrics_url else ""
            self.say(f"Training {status.env_id} in {status.run}{metrics}")
            self._next_line_seconds = status.train_seconds + 1
            self._next_advice_seconds = status.train_seconds + _FIRST_ADVICE_SECONDS
        elif status.train_seconds >= self._next_line_seconds or not status.live:
            self.say(line(status))
            self._next_line_seconds = status.train_seconds + _LINE_EVERY_SECONDS
            if status.advice and status.train_seconds >= self._next_advice_seconds:
                self.say(f"Bottleneck: {status.bottleneck} ({status.advice})")
                self._next_advice_seconds = status.train_seconds + _ADVICE_EVERY_SECONDS

    def say(self, message: str) -> None:
        self._console.print(message, soft_wrap=True, emoji=False)

    def close(self) -> None:
        self._live.stop()
