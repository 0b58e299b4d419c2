"""The product on a GPU, in parts of under eight minutes that write their figures as they go.

python benchmarks/gpu.py --out figures
python benchmarks/gpu.py apex pong
python benchmarks/gpu.py --device cpu --transitions 20000 --run-seconds 40

selftest  `qfleet selftest` through Ray.
learner   The learner alone, fed by the real replay in its process, which is full of copies of a
          recording and takes in more at 8 samples per insert. Its time includes sampling,
          decoding, transfers, priorities and taking out weights. The plain loop does `apex`'s
          arithmetic on stacks that are already on the device.
apex      Real actors on Seaquest through Ray, at 1 and at 4 samples per insert.
btr       The same with `btr`, after a tenth of its warm-up.
pong      The `pong` preset through Ray, on three seeds.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import presets
import qfleet
from measuring import count, options_parser, print_row, print_table
from qfleet.capacity import machine

_ROW_SECONDS = 10
"""What the status's rates and shares cover."""


def selftest(options) -> None:
    command = [sys.executable, "-m", "qfleet", "selftest", "--device", options.device]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
    print(f"\nExit code {process.returncode}.\n")


def learner(options) -> None:
    from gpu_learner import learner_rows

    print_table(["Learner", "Updates", "Samples a second", "× plain"], learner_rows(options))


def follow(preset: str, settings: dict, options) -> None:
    settings |= {"env.id": "ALE/Seaquest-v5", "learner.device": options.device}
    settings |= {"stop.seconds": options.run_seconds, "eval.episodes": 0}
    shown = 0

    def show(now: qfleet.Status) -> None:
        nonlocal shown
        if now.state == "running" and (row := now.train_seconds // _ROW_SECONDS) > shown:
            shown, busy = row, "not measured" if now.gpu_busy is None else f"{now.gpu_busy:.0%}"
            figures = now.train_seconds, now.actors, now.env_steps_per_second
            cells = [f"{figure:,.0f}" for figure in (*figures, now.samples_per_second)]
            print_row(*cells, busy, now.bottleneck or "")

    print(f"`qfleet train {preset}", *(f"{k}={v}" for k, v in settings.items()), end="`\n\n")
    print_row("Seconds", "Actors", "Env steps/s", "Samples/s", "Device busy", "Bottleneck")
    print("|--:" * 5 + "|---|")
    with tempfile.TemporaryDirectory() as scratch:
        last = qfleet.train(preset, settings, out=Path(scratch), callback=show, progress=False)
    print(f"\nUpdates: {last.update_method}.\n")


def apex(options) -> None:
    for ratio in (1, 4):
        follow("apex", {"replay.samples_per_insert": ratio}, options)


def btr(options) -> None:
    follow("btr", {"actors.device": options.device, "replay.warmup_transitions": 20_000}, options)


def pong(options) -> None:
    settings = [f"learner.device={options.device}", f"stop.seconds={options.run_seconds}"]
    with tempfile.TemporaryDirectory() as runs:
        presets.report("pong", settings, range(1, 4), 30, Path(runs))


@contextmanager
def copied_to(path: Path) -> Iterator[None]:
    with path.open("w", buffering=1) as file:
        screen = sys.stdout

        def write(text: str) -> None:
            file.write(text)
            screen.write(text)

        with redirect_stdout(SimpleNamespace(write=write, flush=screen.flush)):
            yield


def main() -> None:
    parts = {part.__name__: part for part in (selftest, apex, btr, pong, learner)}
    parser = options_parser(__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="all of them if none")
    parser.add_argument("--out", type=Path, help="a folder that gets each part's PART.md")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--run-seconds", type=count, default=100, help="of each run on Ray (100)")
    parser.add_argument("--transitions", type=count, default=1_000_000, help="for `learner`")
    parser.add_argument("--seconds", type=float, default=3, help="of each of its timings (3)")
    parser.add_argument("--repeats", type=count, default=5, help="of each of its timings (5)")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"{unknown.pop()} is not one of {', '.join(parts)}")
    import torch

    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU. --device cpu measures the same on the CPU")
    name = torch.cuda.get_device_name() if options.device == "cuda" else "No GPU"
    with tempfile.TemporaryDirectory() as scratch:
        out = options.out or Path(scratch)
        out.mkdir(parents=True, exist_ok=True)
        for part in options.parts or parts:
            with copied_to(out / f"{part}.md"):
                print(f"{part}: {name}, {machine.cores()} cores, torch {torch.__version__}.\n")
                parts[part](options)


if __name__ == "__main__":
    main()
