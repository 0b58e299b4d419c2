"""`qfleet check`."""

from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from qfleet.cli.app import Json, Overrides, Source, app, prints_to_stderr
from qfleet_core.errors import some_of
from qfleet_core.lasting import lasting

if TYPE_CHECKING:
    from qfleet.training.rehearsal import Checkup


@app.command()
def check(
    config: Source,
    overrides: Overrides = None,
    seconds: Annotated[float, typer.Option(help="How long to time each role.")] = 2.0,
    as_json: Json = False,
) -> None:
    """Try a config without training: spaces, memory, speed, bottleneck, time and cost."""
    with lasting():
        from qfleet.training import rehearsal

    with prints_to_stderr():
        checkup = rehearsal.check(config, overrides or [], seconds=seconds)
    if as_json:
        print(checkup.model_dump_json())
        return
    for label, text in (*_findings(checkup), *_outlook(checkup)):
        print(f"{label:13}{text}")


def _findings(checkup: "Checkup") -> Iterator[tuple[str, str]]:
    from qfleet.capacity.memory import size

    spec, files = checkup.spec, checkup.local_files
    yield "Environment", checkup.env_id
    for index, leaf in enumerate(spec.leaves):
        kind = f"{leaf.features:,} categories, one-hot" if leaf.states else leaf.dtype
        if leaf.has_units and checkup.standardised:
            kind += ", standardised"
        elif leaf.scale != 1:
            kind += f", divided by {1 / leaf.scale:.0f}"
        if checkup.network != "mlp" and leaf in spec.images:
            kind += f", an image with channels {'last' if leaf.channels_last else 'first'}"
        yield "" if index else "Observations", f"{leaf.name} {list(leaf.shape)}: {kind}"
    yield "", f"{spec.frame_bytes:,} bytes a frame, in stacks of {spec.stack}"
    holder = "observation" if spec.mask_in_observation else "info"
    masks = f', masked by {holder}["action_mask"]' if spec.masked else ""
    yield "Actions", f"{spec.action(0)} to {spec.action(spec.actions - 1)}{masks}"
    if spec.habits.own_process:
        yield "Instances", "only one at a time" if spec.habits.alone else "a process for each"
    yield "Network", f"{checkup.network}, {checkup.network_bytes // 4:,} weights"
    if files:
        yield "Your code", some_of(files, 8)
    replay, other = checkup.replay_bytes, checkup.other_bytes
    parts = f"{size(replay)} of full replay, {size(other)} of processes, messages and cache"
    yield "Memory", f"{size(replay + other)} of {size(checkup.free_bytes)} free: {parts}"


def _outlook(checkup: "Checkup") -> Iterator[tuple[str, str]]:
    speeds, ahead = checkup.speeds, checkup.forecast
    yield "One actor", f"{speeds.actor_env_steps_per_second:,.0f} env steps/s"
    where = f"{speeds.learner_device} with {speeds.learner_threads} thread(s)"
    yield "Learner", f"{speeds.learner_samples_per_second:,.0f} samples/s, on {where}"
    limit = f"this machine's {checkup.cores} core(s)"
    limit = limit if ahead.bottleneck == "cores" else f"the {ahead.bottleneck}"
    rate = f"{ahead.env_steps_per_second:,.0f} env steps/s with {ahead.actors} actor(s)"
    yield "Bottleneck", f"{limit}, at up to {rate}"
    crowded = ahead.suggested_actors >= max(2, checkup.cores)
    room = f", given more than the {checkup.cores} core(s) here" * crowded
    yield "", f"actors.count={ahead.suggested_actors} keeps the learner busy{room}"
    if ahead.seconds is None:
        yield "Time", "open: set stop.env_steps for an estimate"
    else:
        time = timedelta(seconds=max(1, round(min(ahead.seconds, 1e12))))
        yield "Time", f"about {time} to the stop limit, plus start-up and evaluation"
    if ahead.dollars is not None:
        yield "Cost", f"about ${ahead.dollars:,.2f}"
