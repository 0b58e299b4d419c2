"""How busy `apex` keeps a device, through Ray, with a stand-in for the GPU.

python benchmarks/feeding.py
python benchmarks/feeding.py --update-ms 2 1.5 1 --json

The stand-in takes --update-ms for each update, one after another and while the host goes on, and
its memory holds the whole replay. Moving data and gathering stacks take it no time. Synthetic
actors send recorded Seaquest packets. The replay, decoding, indexing, priorities, publishing and
the supervisor are real.
"""

import json
import math
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import qfleet
from data_path import random_packets
from feeding_parts import StandInLearner, SyntheticActor
from measuring import add_set_option, count, importable_by_workers, options_parser, print_table
from qfleet.fleets.on_ray import fleet
from qfleet.settings.sources import load_config

WORK = {
    "preset": "apex",
    "env.id": "ALE/Seaquest-v5",
    "replay.samples_per_insert": 4,
    "learner": {"device": "cpu", "precision": "bfloat16", "threads": 1, "cache_gb": 0},
    "eval.episodes": 0,
}
_PLAYED_TRANSITIONS = 16_384
_SETTLING_SECONDS = 5
"""From the first update until the measurement. The run has as long again for its warm-up."""


def measure(update_ms: float, packets: list, options) -> dict:
    seconds = 2 * _SETTLING_SECONDS + options.seconds
    settings = [*options.set, f"actors.count={options.actors}", f"stop.seconds={seconds}"]
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch) / "ends.npy"
        pace = {"packets": packets, "steps_per_second": options.actor_steps}
        shells = {
            "LearnerShell": type("Learner", (StandInLearner,), {"ms": update_ms, "log": log}),
            "ActorShell": type("Actor", (SyntheticActor,), pace),
        }
        with mock.patch.multiple(fleet, **shells):
            status = qfleet.train(WORK, settings, out=Path(scratch) / "run", progress=False)
        ends = np.load(log)
    since = ends - ends[1] - _SETTLING_SECONDS
    updates = np.count_nonzero((since > 0) & (since <= options.seconds))
    return {
        "update_ms": update_ms,
        "device_busy": updates * update_ms / 1e3 / options.seconds,
        "samples_per_second": updates * status.samples / status.updates / options.seconds,
    }


def main() -> None:
    parser = options_parser(__doc__)
    parser.add_argument("--update-ms", type=float, nargs="+", default=[2.0], help="(2)")
    parser.add_argument("--seconds", type=count, default=40, help="that are measured (40)")
    parser.add_argument("--actors", type=count, default=2, help="synthetic ones (2)")
    parser.add_argument("--actor-steps", type=float, default=math.inf, help="a second (no limit)")
    add_set_option(parser)
    parser.add_argument("--json", action="store_true", help="print a line for each device")
    options = parser.parse_args()
    importable_by_workers()
    played = list(random_packets(load_config(WORK, options.set), _PLAYED_TRANSITIONS))
    packets = played[len(played) // 2 :]  # the first show little but the opening screen
    results = (measure(update_ms, packets, options) for update_ms in options.update_ms)
    if options.json:
        for result in results:
            print(json.dumps(result), flush=True)
        return
    styles = "g", ".1%", ",.0f"
    header = ["An update, ms", "Device busy", "Samples a second"]
    print_table(header, (list(map(format, each.values(), styles)) for each in results))


if __name__ == "__main__":
    main()
