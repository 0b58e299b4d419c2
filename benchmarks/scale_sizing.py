"""What one GPU needs around it, projected from the figures of the other parts."""

import math
from collections.abc import Iterator

from measuring import print_table
from scale_replay import plan_of, wire_bytes

SAMPLES_PER_SECOND = (200_000, 50_000)
SAMPLES_PER_INSERT = (1, 4, 8)
ACTORS_PER_NODE = 16
BUSY_SHARE = 0.85
"""What a process can give to its work, with time left for messages and bursts."""


def _gigabits(bytes_per_second: float) -> str:
    return f"{8 * bytes_per_second / 1e9:.2f}"


def _rows(options, figures: dict, actor_steps_per_second: float) -> Iterator[tuple]:
    config, transition_bytes = plan_of(options.game).config, wire_bytes(options.game)
    for samples in SAMPLES_PER_SECOND:
        publishes = samples / config.learner.batch_size / config.learner.publish_period_updates
        for ratio in SAMPLES_PER_INSERT:
            steps = samples / ratio
            actors = math.ceil(steps / actor_steps_per_second / BUSY_SHARE)
            shards, drawn = [], []
            for cached in (1.0, 0.1):
                sample_seconds, sample_bytes = figures["sample", cached]
                cores = steps * figures["insert_seconds"] + samples * sample_seconds
                shards.append(str(math.ceil(cores / BUSY_SHARE)))
                # Each new chunk goes to the learner's cache once.
                drawn.append(_gigabits(steps * transition_bytes + samples * sample_bytes))
            # A node fetches a version once, and only if one of its actors is told of it.
            node_packets = steps / config.packet_transitions * min(1, ACTORS_PER_NODE / actors)
            node_bytes = min(publishes, node_packets) * figures["weights_bytes"]
            nodes = math.ceil(actors / ACTORS_PER_NODE)
            yield (
                f"{samples:,}",
                ratio,
                f"{actors:,}",
                " / ".join(shards),
                _gigabits(steps * transition_bytes),
                " / ".join(drawn),
                _gigabits(node_bytes),
                _gigabits(nodes * node_bytes),
            )


def sizing(options, figures: dict) -> None:
    from data_path import bare_rate

    config = plan_of(options.game).config
    speed = options.actor_steps or bare_rate(config, options.seconds * options.repeats)
    source = "as given" if options.actor_steps else "stepping and inference alone, measured here"
    print(
        f"A projection, not a measurement: one GPU on {options.game} with the `apex` preset. The "
        f"GPU's speed is assumed. An actor makes {speed:,.0f} steps a second ({source}), a node "
        f"holds {ACTORS_PER_NODE}, and actors and shards are {BUSY_SHARE:.0%} busy. Shards cost "
        f"what was measured at {options.actors[-1]:,} actors and the larger replay, and are taken "
        "to share the work evenly. Pairs are for all of the replay cached on the GPU, and a tenth. "
        "Traffic is in Gbit/s; from replay to learner it stays within their node.\n"
    )
    header = ["Samples a second", "Samples per insert", "Actors", "Shards", "Packets in"]
    header += ["Replay to learner", "Weights to each node", "Weights to all"]
    print_table(header, _rows(options, figures, speed))
