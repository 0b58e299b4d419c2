"""Each part that all actors share, alone under a synthetic crowd of 8 to 1,024 of them.

python benchmarks/scale.py [inserts] [sampling] [together] [weights] [supervisor]

The parts under test are the product's own, on a private Ray. A few processes stand for the actors
and share the machine's cores, so wall rates are a floor, and CPU time is the figure to compare.
With inserts, sampling and weights measured, it ends with a sizing table projected from them.
"""

import torch

from measuring import count, importable_by_workers, options_parser
from qfleet.capacity import machine
from qfleet.fleets.on_ray.session import private_ray
from scale_replay import inserts, sampling, together
from scale_sizing import sizing
from scale_supervisor import supervisor
from scale_weights import weights

PARTS = {part.__name__: part for part in (inserts, sampling, together, weights, supervisor)}


def main() -> None:
    parser = options_parser(__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, all")
    parser.add_argument("--actors", type=count, nargs="+", default=[8, 64, 256, 1024])
    parser.add_argument("--game", default="Seaquest", help="inserts are also measured on Pong")
    parser.add_argument("--capacity", type=count, default=1_000_000, help="and ten times this")
    parser.add_argument("--seconds", type=float, default=1.5, help="of each repeat")
    parser.add_argument("--repeats", type=count, default=3)
    parser.add_argument("--actor-steps", type=count, help="a second, for the sizing table")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"{', '.join(sorted(unknown))} should be among {', '.join(PARTS)}")
    options.actors.sort()
    chosen, figures = options.parts or list(PARTS), {}

    torch.set_num_threads(1)
    importable_by_workers()
    with private_ray(machine.cores(), 3_000_000_000):
        for name in chosen:
            PARTS[name](options, figures)
    if {"inserts", "sampling", "weights"} <= set(chosen):
        sizing(options, figures)


if __name__ == "__main__":
    main()
