"""Every setting of a run: frozen, and validated once.

The docstring under each key is its line in docs/configuration.md.
"""

import re
from typing import Annotated, Any, Literal, Self, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PlainValidator,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from qfleet_core.kwargs import Kwargs
from qfleet_core.spec import Habits


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


_Int = Annotated[int, BeforeValidator(_refuse_bool), Field(lt=2**62)]
_Float = Annotated[float, BeforeValidator(_refuse_bool)]
Count = Annotated[_Int, Field(ge=1)]
Natural = Annotated[_Int, Field(ge=0)]
Positive = Annotated[_Float, Field(gt=0)]
NonNegative = Annotated[_Float, Field(ge=0)]
Fraction = Annotated[_Float, Field(ge=0, le=1)]

MAX_ACTORS = 4096
_TORSOS = ("mlp", "cnn", "impala")


def _actor_count(value: object) -> int | Literal["auto"]:
    if value == "auto":
        return "auto"
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if is_number and value in range(1, MAX_ACTORS + 1):
        return int(cast(float, value))
    raise ValueError(f"should be auto, or a whole number from 1 to {MAX_ACTORS}")


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        validate_default=True,
        use_attribute_docstrings=True,
    )


class Schedule(Section):
    """A value that moves linearly from `start` to `end`. A plain number stands for a constant."""

    start: NonNegative
    end: NonNegative
    env_steps: Count

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, value: object) -> object:
        if isinstance(value, dict | Schedule):
            return value
        return {"start": value, "end": value, "env_steps": 1}

    @model_serializer(mode="wrap")
    def _to_number(self, as_mapping: SerializerFunctionWrapHandler) -> Any:
        return self.start if self.start == self.end else as_mapping(self)

    def at(self, env_steps: int) -> float:
        return self.start + (self.end - self.start) * min(1.0, env_steps / self.env_steps)


class FractionSchedule(Schedule):
    start: Fraction
    end: Fraction


class PositiveSchedule(Schedule):
    start: Positive
    end: Positive


class RateSchedule(Schedule):
    start: Positive


def _import_path(path: str) -> str:
    """`module:name`, which may be written with a dot for the colon."""
    if found := re.fullmatch(r"(\w+(?:\.\w+)*)[:.](\w+)", path):
        return f"{found[1]}:{found[2]}"
    raise ValueError("should be an import path, such as my_module:MyClass")


def _network_kind(kind: str) -> str:
    if kind in _TORSOS:
        return kind
    try:
        return _import_path(kind)
    except ValueError:
        raise ValueError("should be 'mlp', 'cnn' or 'impala', or my_module:MyNetwork") from None


class WrapperConfig(Section):
    """A wrapper class, or a function of an environment. A plain path stands for no kwargs."""

    id: Annotated[str, AfterValidator(_import_path)]
    kwargs: Kwargs = {}

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: object) -> object:
        return {"id": value} if isinstance(value, str) else value


class EnvConfig(Section):
    id: str
    """A Gymnasium id, `module:Env-v0`, or a class or function as `module:name`."""
    kwargs: Kwargs = {}
    """Passed to `gymnasium.make`. Atari also takes the options of ALE's `AtariVectorEnv`."""
    wrappers: tuple[WrapperConfig, ...] = ()
    """Applied innermost first. Each is `module:name`, or `{id: module:name, kwargs: {...}}`."""
    omit: tuple[str, ...] = ()
    """Keys of a `Dict` or `Tuple` observation that are left out, such as `mission` or `arm.0`."""
    use_action_mask: bool = True
    """Obey an `action_mask` in the observation or in `info`, if the environment gives one."""
    frame_stack: Annotated[Count, Field(le=64)] = 1
    """How many of the latest frames the network sees."""
    clip_rewards: bool = False
    """Learn from rewards clipped to [−1, 1]. Reported scores are never clipped."""
    life_loss_ends_return: bool = False
    """Stop bootstrapping when `info["lives"]` falls. The game and its score go on."""
    scores: Literal["own", "wrapped"] = "own"
    """Whose rewards make a score: the environment's own, or those that leave its wrappers."""
    own_process: bool | None = None
    """Give each instance a process. By default, only if a trial shows that it needs one."""
    conventions: Literal[1, 2] = 2
    """How wrappers and spaces are read. A run that was stored in format 1 keeps 1."""

    def with_kwargs(self, kwargs: dict[str, JsonValue]) -> Self:
        return self.model_copy(update={"kwargs": self.kwargs | kwargs})

    def suiting(self, habits: Habits) -> Self:
        return self.model_copy(update={"own_process": True}) if habits.own_process else self


class ActorsConfig(Section):
    count: Annotated[int | Literal["auto"], PlainValidator(_actor_count)] = 1
    """Actor processes. `auto` adds them while the learner starves, and removes idle ones."""
    min_count: Annotated[Count, Field(le=MAX_ACTORS)] = 1
    """The fewest actors under `auto`, and the number that it starts with."""
    max_count: Annotated[Count, Field(le=MAX_ACTORS)] | None = None
    """The most actors under `auto`. By default, what the live cores hold beside the learner."""
    envs_per_actor: Annotated[Count, Field(le=4096)] = 16
    """Environments that each actor steps, with one forward pass for all."""
    chunk_steps: Annotated[Count, Field(le=1024)] = 16
    """Steps of one environment that are compressed together. Shortened for a tiny replay."""
    device: Literal["cpu", "cuda"] = "cpu"
    """Where actors and the evaluator run the network."""
    gpu_fraction: Annotated[Positive, Field(le=0.5)] = 0.125
    """The share of a GPU that each actor, and the evaluator, reserves."""
    threads: Annotated[Count, Field(le=256)] = 1
    """Cores for each actor: its emulator threads and torch threads."""

    @property
    def first_count(self) -> int:
        return self.min_count if self.count == "auto" else self.count


class ExplorationConfig(Section):
    kind: Literal["epsilon", "ladder", "boltzmann"] = "epsilon"
    """One scheduled ε, Ape-X's fixed ε for each environment, or a softmax over Q."""
    epsilon: FractionSchedule = FractionSchedule(start=1.0, end=0.05, env_steps=10_000)
    """The chance of a random action."""
    ladder_base: Fraction = 0.4
    """Environment i of N, counted over all actors, has ε = base^(1 + exponent × i / (N − 1))."""
    ladder_exponent: NonNegative = 7.0
    """See `ladder_base`."""
    temperature: PositiveSchedule = PositiveSchedule(start=1.0, end=0.05, env_steps=10_000)
    """An action's chance is proportional to exp(Q / temperature)."""


class NetworkConfig(Section):
    kind: Annotated[str, AfterValidator(_network_kind)] = "mlp"
    """`mlp`, `cnn` (plain convolutions), `impala` (residual blocks), or your `module:Network`."""
    kwargs: Kwargs = {}
    """Passed to your own network."""
    standardise_observations: bool = True
    """Give each feature, and each channel of a picture, zero mean and unit variance."""
    scale_values: bool = True
    """Learn values on a scale that follows the rewards. Q-values stay in the rewards' units."""
    convolutions: tuple[tuple[Count, Count, Count], ...] = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
    """(channels, kernel, stride) of each layer. The default is the Nature network's."""
    impala_width: Count = 2
    """Multiplies Impala's 16, 32 and 32 channels."""
    spectral_norm: bool = False
    """Spectral normalisation of Impala's residual convolutions."""
    pool_size: Count | None = None
    """Max-pool the last feature map to this height and width."""
    centre_images: bool = False
    """Subtract the first batch's mean frame, so that the scenery is near zero."""
    frame_differences: bool = False
    """Show the network what changed between frames, in place of the older frames."""
    hidden: tuple[Count, ...] = (128, 128)
    """Widths of the dense layers."""
    layer_norm: bool = False
    """LayerNorm in each dense layer."""
    dueling: bool = False
    """Separate value and advantage streams, each with its own last dense layer."""
    noisy: bool = False
    """Learned noise in the last dense layer and the output. Evaluation runs without it."""
    quantiles: Annotated[Count, Field(le=256)] | None = None
    """Learn the return's distribution (IQN) from this many quantiles."""

    @property
    def is_own(self) -> bool:
        return self.kind not in _TORSOS

    @property
    def has_torso(self) -> bool:
        return self.kind in ("cnn", "impala")


class ReplayConfig(Section):
    enabled: bool = True
    """If false, each transition is trained on once, in the order of arrival."""
    capacity: Count = 100_000
    """Transitions kept. The oldest go first."""
    shards: Annotated[Count, Field(le=64)] = 1
    """Replay processes, which share the capacity and the budget equally."""
    memory_gb: Annotated[Positive, Field(le=100_000)] | None = None
    """The replay's budget. By default, as much as it could need, within half the free memory."""
    warmup_transitions: Natural = 1_000
    """Transitions collected before the first update."""
    samples_per_insert: Annotated[Positive, Field(le=100_000)] = 8.0
    """Samples trained for each transition after warm-up. The faster side waits."""
    prioritised: bool = False
    """Sample in proportion to |TD error|^α."""
    priority_exponent: Annotated[Positive, Field(le=1)] = 0.6
    """α."""
    importance_exponent: FractionSchedule = FractionSchedule.model_validate(0.4)
    """β, the strength of the correction for prioritised sampling."""


class LearnerConfig(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a GPU if there is one, and is refused if torch cannot use it."""
    threads: Annotated[Count, Field(le=256)] | None = None
    """Torch threads. By default, the cores that actors leave idle; one for an MLP."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The floats of the torso. `auto` is bfloat16 where the hardware has it."""
    cuda_graph: bool = True
    """On a GPU, record the update once and replay it."""
    gamma: Fraction = 0.99
    """The discount."""
    n_step: Annotated[Count, Field(le=255)] = 1
    """Rewards summed before bootstrapping."""
    cut_at_new_rewards: bool = False
    """Bootstrap sooner, after a reward that is neither 0 nor the same as the one before it."""
    batch_size: Annotated[Count, Field(le=65_536)] = 128
    """Samples in an update."""
    learning_rate: RateSchedule = RateSchedule.model_validate(1e-3)
    """Adam's step size."""
    adam_epsilon: Positive = 1e-8
    """Adam's ε."""
    max_gradient_norm: Positive | None = 10.0
    """Longer gradients are scaled down to this."""
    loss: Literal["huber", "squared"] = "huber"
    """The penalty on a TD error."""
    double: bool = True
    """The online network picks the next action and the target network values it."""
    munchausen: bool = False
    """Soft targets with a log-policy bonus."""
    munchausen_temperature: Positive = 0.03
    """τ."""
    munchausen_scale: Fraction = 0.9
    """α."""
    target_network: bool = True
    """If false, targets come from the online network."""
    target_period_updates: Count = 100
    """Updates between moves of the target network."""
    target_mix: Annotated[Positive, Field(le=1)] = 1.0
    """How far the target network moves toward the online one: 1 copies, less is a soft update."""
    publish_period_updates: Count = 16
    """Updates between weight broadcasts."""
    prefetch_batches: Annotated[Count, Field(le=256)] = 8
    """Batches fetched in one call, while the last ones train."""
    cache_gb: Annotated[NonNegative, Field(le=100_000)] | None = None
    """Decoded frames kept in the device's memory. By default up to 1 GB, or half a GPU's free."""


class EvalConfig(Section):
    episodes: Annotated[Natural, Field(le=1_000_000)] = 20
    """Episodes in an evaluation. With 0, nothing is evaluated during training."""
    epsilon: Fraction = 0.0
    """The chance of a random action in evaluation."""
    every_env_steps: Count = 5_000
    """The least gap between evaluations. Long runs widen it to spend about 5% on them."""
    max_episode_steps: Count = 27_000
    """An episode is cut off here, and counted as capped."""
    env_kwargs: Kwargs = {}
    """Replace those of `env.kwargs` in evaluation. The spaces must stay the same."""


class StopConfig(Section):
    env_steps: Count | None = None
    """Stop after exactly this many agent decisions."""
    seconds: Positive | None = None
    """Stop after this much training time."""
    score: _Float | None = None
    """Stop when an evaluation averages at least this."""
    dollars: Positive | None = None
    """Stop when the run has cost this much, by the prices under `cost`."""


class CostConfig(Section):
    dollars_per_hour: NonNegative = 0.0
    """The price of the machines that are there whatever the actor count."""
    dollars_per_actor_hour: NonNegative = 0.0
    """The price of each live actor on top of that, for workers that come and go."""

    @property
    def priced(self) -> bool:
        return self.dollars_per_hour + self.dollars_per_actor_hour > 0


class CheckpointConfig(Section):
    every_seconds: Positive = 60.0
    """The most training that a kill can lose."""
    keep: Annotated[Count, Field(ge=2, le=1000)] = 3
    """How many of the newest checkpoints stay."""
    lease_seconds: Annotated[Positive, Field(ge=1, le=3600)] = 20.0
    """A trainer that is silent for this long can be replaced by another."""


class SupervisionConfig(Section):
    stuck_seconds: Annotated[Positive, Field(ge=1)] = 60.0
    """An actor or evaluator silent for this long is replaced. Other roles get five times it."""
    max_tries: Count = 5
    """A role that fails this many times, each within five minutes of starting, ends the run."""


class MetricsConfig(Section):
    host: str = "127.0.0.1"
    """The address on which `/metrics` listens."""
    port: Annotated[Natural, Field(le=65_535)] | None = 0
    """Its port. 0 takes a free one, and null serves nothing."""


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

    def inert_keys(self) -> dict[str, str]:
        """The keys that do nothing under the other settings, each with what would enable it."""
        exploration, network, learner = self.exploration.kind, self.network, self.learner
        needs = [
            (
                self.actors.count == "auto",
                "actors.count=auto",
                ["actors.min_count", "actors.max_count"],
            ),
            (self.actors.device == "cuda", "actors.device=cuda", ["actors.gpu_fraction"]),
            (exploration == "epsilon", "exploration.kind=epsilon", ["exploration.epsilon"]),
            (
                exploration == "ladder",
                "exploration.kind=ladder",
                ["exploration.ladder_base", "exploration.ladder_exponent"],
            ),
            (exploration == "boltzmann", "exploration.kind=boltzmann", ["exploration.temperature"]),
            (network.kind == "cnn", "network.kind=cnn", ["network.convolutions"]),
            (
                network.kind == "impala",
                "network.kind=impala",
                ["network.impala_width", "network.spectral_norm"],
            ),
            (
                network.has_torso,
                "network.kind=cnn or impala",
                ["network.pool_size", "learner.precision"],
            ),
            (
                network.kind != "mlp",
                "network.kind=cnn, impala or your own",
                ["network.centre_images"],
            ),
            (
                network.kind != "mlp" and self.env.frame_stack > 1,
                "network.kind=cnn, impala or your own, and env.frame_stack above 1",
                ["network.frame_differences"],
            ),
            (
                learner.device != "cpu" and not network.is_own,
                "a GPU and a built-in network",
                ["learner.cuda_graph"],
            ),
            (bool(network.hidden), "a layer in network.hidden", ["network.layer_norm"]),
            (network.is_own, "your own network in network.kind", ["network.kwargs"]),
            (
                not network.is_own,
                "network.kind=mlp, cnn or impala",
                [f"network.{k}" for k in ("hidden", "layer_norm", "dueling", "noisy", "quantiles")],
            ),
            (
                self.replay.enabled,
                "replay.enabled=true",
                [
                    "replay.warmup_transitions",
                    "replay.samples_per_insert",
                    "replay.prioritised",
                    "replay.shards",
                ],
            ),
            (
                self.prioritised,
                "replay.prioritised=true",
                ["replay.priority_exponent", "replay.importance_exponent"],
            ),
            (
                learner.munchausen,
                "learner.munchausen=true",
                ["learner.munchausen_temperature", "learner.munchausen_scale"],
            ),
            (
                learner.target_network,
                "learner.target_network=true",
                ["learner.target_period_updates", "learner.target_mix", "learner.double"],
            ),
            (learner.n_step > 1, "learner.n_step above 1", ["learner.cut_at_new_rewards"]),
            (self.metrics.port is not None, "a metrics.port", ["metrics.host"]),
        ]
        return {key: need for met, need, keys in needs if not met for key in keys}
