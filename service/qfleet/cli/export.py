"""`qfleet export` and `qfleet code`: taking things out of a run."""

from pathlib import Path
from typing import Annotated

import typer

from qfleet.cli.app import Redis, Run, Trust, Which, app, prints_to_stderr
from qfleet_core.errors import BadInputError
from qfleet_core.lasting import lasting


@app.command()
def export(
    run: Run,
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="The file to write.")],
    policy: Which = "best",
    trust: Trust = False,
    redis: Redis = None,
) -> None:
    """Write a run's policy as an ONNX file that needs only onnxruntime."""
    with lasting(), prints_to_stderr():  # most of the exporter is imported as it runs
        from qfleet.results import exporting

        done = exporting.export(run, out, policy, redis=redis, trust=trust)
    print(f"Wrote {done.path}: the {done.policy} policy, at update {done.updates:,}.")
    width = max(len(port.name) for port in done.inputs + done.outputs)
    for side, ports in (("in", done.inputs), ("out", done.outputs)):
        for name, dtype, shape in ports:
            axes = ", ".join(map(str, ("batch", *shape)))
            print(f"  {side:3}  {name:{width}}  {dtype:7}  [{axes}]")
    print(f"Input: {done.observation}")
    print(
        f"It matched the live policy on {done.observations_checked} random inputs of that form: "
        f"Q-values differed by at most {done.largest_difference:.1e}."
    )


@app.command()
def code(
    run: Run,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new or empty folder.")],
    policy: Which = "best",
    redis: Redis = None,
) -> None:
    """Copy out the code that is stored in a run, without running any of it."""
    from qfleet.results import policies
    from qfleet.user_code import import_path

    info = policies.stored_policy(run, policy, redis)[0].info
    if out.exists() and any(out.iterdir()):
        raise BadInputError(f"--out {out} already holds something. Choose another.")
    import_path.unpack(info.code.files, out)
    print(f"Wrote {len(info.code.files)} stored file(s) to {out}. The policy's settings:")
    shown = {"env": True, "network": {"kind", "kwargs"}, "eval": {"env_kwargs"}}
    print(info.model_dump_json(indent=2, include=shown))  # type: ignore[arg-type]
