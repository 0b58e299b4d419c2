"""A run's whole config: frozen, validated once, with the rules that cross its sections."""

from typing import Any, Self

from pydantic import (
    model_validator,
)

from qfleet_core.config_sections import (
    MAX_ACTORS,
    ActorsConfig,
    CheckpointConfig,
    CostConfig,
    EnvConfig,
    EvalConfig,
    ExplorationConfig,
    LearnerConfig,
    MetricsConfig,
    NetworkConfig,
    ReplayConfig,
    StopConfig,
    SupervisionConfig,
)
from qfleet_core.config_values import Natural, Section

_MOST_LAG_UPDATES = 1000
_EXPLORATION_KEYS = {
    "epsilon": "epsilon",
    "ladder": "ladder_base ladder_exponent",
    "boltzmann": "temperature",
}
_TORSO_KEYS = {
    "cnn": "convolutions position_bias residual_layers",
    "impala": "impala_width spectral_norm",
}


class Config(Section):
    seed: Natural = 0
    """Seeds the network, the environments, exploration and sampling."""
    env: EnvConfig
    actors: ActorsConfig = ActorsConfig()
    exploration: ExplorationConfig = ExplorationConfig()
    network: NetworkConfig = NetworkConfig()
    replay: ReplayConfig = ReplayConfig()
    learner: LearnerConfig = LearnerConfig()
    eval: EvalConfig = EvalConfig()
    stop: StopConfig = StopConfig()
    cost: CostConfig = CostConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    supervision: SupervisionConfig = SupervisionConfig()
    metrics: MetricsConfig = MetricsConfig()

    @model_validator(mode="after")
    def _forget_inert_keys(self) -> Self:
        """They take their defaults, as they do when the saved file, which omits them, is read."""
        for key in self.inert_keys():
            heading, name = key.split(".")
            section, default = getattr(self, heading), type(self).model_fields[heading].default
            vars(self)[heading] = section.model_copy(update={name: getattr(default, name)})
        return self

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        replay = self.replay
        if self.warmup_transitions > replay.capacity:
            raise ValueError(
                f"replay.warmup_transitions={replay.warmup_transitions} is above "
                f"replay.capacity={replay.capacity}. Lower the first or raise the second."
            )
        backlog = self.slack_samples + self.packet_transitions
        if not replay.enabled and replay.capacity < backlog:
            raise ValueError(
                f"replay.capacity={replay.capacity} cannot hold what waits for the learner "
                f"while replay.enabled=false. Raise it to {backlog}."
            )
        if self.stop.dollars and not self.cost.priced:
            raise ValueError(
                f"stop.dollars={self.stop.dollars:g} needs a price. Set cost.dollars_per_hour."
            )
        if self.stop.score is not None and not self.eval.episodes:
            raise ValueError(
                f"stop.score={self.stop.score:g} needs evaluation, which eval.episodes=0 switches "
                "off. Set stop.score=null."
            )
        actors = self.actors
        if actors.count == "auto" and actors.min_count > (actors.max_count or MAX_ACTORS):
            raise ValueError(
                f"actors.min_count={actors.min_count} is above actors.max_count={actors.max_count}."
            )
        if actors.first_count > self.most_actors:
            raise ValueError(
                f"replay.capacity={replay.capacity} is too small for {actors.first_count} actors, "
                f"which send {self.packet_transitions} transitions at a time. Raise it, or lower "
                "actors.count or actors.envs_per_actor."
            )
        if self.shards > replay.capacity:
            raise ValueError(f"replay.shards={replay.shards} is above replay.capacity. Lower it.")
        network, learner = self.network, self.learner
        if network.bins and not (self.env.clip_rewards or network.scale_values):
            raise ValueError(
                f"network.bins={network.bins} holds values only up to ±100, and the rewards are "
                "neither clipped nor scaled. Set network.scale_values=true or network.bins=null."
            )
        lag_updates = learner.target_period_updates / learner.target_mix
        if learner.publish_target and lag_updates > _MOST_LAG_UPDATES:
            raise ValueError(
                f"learner.publish_target=true would have actors lag {lag_updates:,.0f} updates "
                "(learner.target_period_updates / learner.target_mix), and the most is "
                f"{_MOST_LAG_UPDATES:,}. Set it to false, or move the target faster."
            )
        if self.network.kind == "cnn" and not self.network.convolutions:
            raise ValueError("network.convolutions is empty. Add a layer or set network.kind=mlp.")
        return self

    @property
    def warmup_transitions(self) -> int:
        return self.replay.warmup_transitions if self.replay.enabled else 0

    @property
    def samples_per_insert(self) -> float:
        return self.replay.samples_per_insert if self.replay.enabled else 1.0

    @property
    def prioritised(self) -> bool:
        return self.replay.enabled and self.replay.prioritised

    @property
    def chunk_steps(self) -> int:
        """Short enough that unsent steps, two chunks an env, stay small beside the replay."""
        fitting = self.replay.capacity // (16 * self.actors.envs_per_actor)
        return max(1, min(self.actors.chunk_steps, fitting))

    @property
    def most_actors(self) -> int:
        """With more, one packet from each actor would not fit in the replay."""
        return min(MAX_ACTORS, self.replay.capacity // self.packet_transitions)

    @property
    def shards(self) -> int:
        return self.replay.shards if self.replay.enabled else 1

    @property
    def chunk_frames(self) -> int:
        """A chunk's own frames, the history of its first stack, and its last step's lookahead."""
        return self.env.frame_stack - 1 + self.chunk_steps + self.learner.n_step

    @property
    def packet_transitions(self) -> int:
        """The most transitions in one message from an actor."""
        return self.actors.envs_per_actor * self.chunk_steps

    @property
    def slack_samples(self) -> int:
        """How far the learner may fall behind before actors wait."""
        return self.learner.batch_size * self.learner.prefetch_batches

    def effective(self) -> dict[str, Any]:
        """Every key that has an effect, as JSON."""
        tree = self.model_dump(mode="json")
        for section, name in (key.split(".") for key in self.inert_keys()):
            del tree[section][name]
        return tree

    def inert_keys(self) -> dict[str, str]:
        """The keys that do nothing under the other settings, each with what would enable it."""
        inert: dict[str, str] = {}

        def need(met: object, words: str, section: str, names: str) -> None:
            inert.update({f"{section}.{name}": words for name in names.split() if not met})

        actors, network, learner = self.actors, self.network, self.learner
        need(actors.count == "auto", "actors.count=auto", "actors", "min_count max_count")
        need(actors.device == "cuda", "actors.device=cuda", "actors", "gpu_fraction")
        for kind, names in _EXPLORATION_KEYS.items():
            need(self.exploration.kind == kind, f"exploration.kind={kind}", "exploration", names)
        for kind, names in _TORSO_KEYS.items():
            need(network.kind == kind, f"network.kind={kind}", "network", names)
        need(network.has_torso, "network.kind=cnn or impala", "network", "pool_size")
        pools = network.has_torso and network.pool_size
        need(pools, "a network.pool_size", "network", "pool_channels")
        need(network.has_torso, "network.kind=cnn or impala", "learner", "precision")
        sees, words = network.kind != "mlp", "network.kind=cnn, impala or your own"
        need(sees, words, "network", "centre_images")
        words += ", and env.frame_stack above 1"
        need(sees and self.env.frame_stack > 1, words, "network", "frame_differences")
        graphs = learner.device != "cpu" and not network.is_own
        need(graphs, "a GPU and a built-in network", "learner", "cuda_graph")
        need(network.hidden, "a layer in network.hidden", "network", "layer_norm")
        need(network.is_own, "your own network in network.kind", "network", "kwargs")
        names = "hidden layer_norm dueling noisy quantiles bins"
        need(not network.is_own, "network.kind=mlp, cnn or impala", "network", names)
        need(not network.quantiles, "network.quantiles=null", "network", "bins")
        histogram = network.bins and "network.bins" not in inert
        need(not histogram, "network.bins=null", "learner", "loss")
        names = "warmup_transitions samples_per_insert prioritised shards"
        need(self.replay.enabled, "replay.enabled=true", "replay", names)
        names = "priority_exponent importance_exponent"
        need(self.prioritised, "replay.prioritised=true", "replay", names)
        names = "munchausen_temperature munchausen_scale"
        need(learner.munchausen, "learner.munchausen=true", "learner", names)
        need(not learner.munchausen, "learner.munchausen=false", "learner", "action_gap")
        names = "target_period_updates target_mix double publish_target"
        need(learner.target_network, "learner.target_network=true", "learner", names)
        need(learner.n_step > 1, "learner.n_step above 1", "learner", "cut_at_new_rewards")
        need(self.metrics.port is not None, "a metrics.port", "metrics", "host")
        return inert
