"""Every setting of a run, by section. The docstring under a key is its line in the manual."""

import re
from typing import Annotated, Literal, Self, cast

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    PlainValidator,
    model_validator,
)

from qfleet_core.config_values import (
    Count,
    Fraction,
    FractionSchedule,
    Natural,
    NonNegative,
    Number,
    Positive,
    PositiveSchedule,
    RateSchedule,
    Section,
)
from qfleet_core.kwargs import Kwargs
from qfleet_core.spec import Habits

MAX_ACTORS = 4096
_TORSOS = ("mlp", "cnn", "impala")


def _actor_count(value: object) -> int | Literal["auto"]:
    if value == "auto":
        return "auto"
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if is_number and value in range(1, MAX_ACTORS + 1):
        return int(cast(float, value))
    raise ValueError(f"should be auto, or a whole number from 1 to {MAX_ACTORS}")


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
    """The fewest actors under `auto`: the number that it starts with, and that `--serial` keeps."""
    max_count: Annotated[Count, Field(le=MAX_ACTORS)] | None = None
    """The most actors under `auto`. By default, what the free cores hold beside the learner."""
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
    position_bias: bool = False
    """The last of those learns a bias for each place, which tells later layers where they are."""
    residual_layers: Annotated[Natural, Field(le=64)] = 0
    """Padded 3×3 convolutions that follow, each of which adds its output to its input."""
    pool_channels: Count | None = None
    """Widen the last feature map to this many channels, by a 1×1 convolution, before pooling."""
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
    bins: Annotated[Count, Field(ge=21, le=1024)] | None = None
    """Learn each value as a histogram of this many bins, by cross-entropy. They span ±100."""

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
    """The optimiser's step size."""
    optimiser: Literal["adam", "muon"] = "adam"
    """`muon` takes orthogonal steps in the hidden layers' matrices, and Adam's in the rest."""
    weight_decay: Fraction = 0.0
    """Each update shrinks the weights by this times the learning rate."""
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
    action_gap: Annotated[Fraction, Field(lt=1)] = 0.0
    """Advantage learning: a target loses this share of its action's gap to the best one."""
    target_network: bool = True
    """If false, targets come from the online network."""
    target_period_updates: Count = 100
    """Updates between moves of the target network."""
    target_mix: Annotated[Positive, Field(le=1)] = 1.0
    """How far the target network moves toward the online one: 1 copies, less is a soft update."""
    publish_target: bool = False
    """Act with, evaluate and save the target network. Under soft updates it is an average."""
    publish_period_updates: Count = 16
    """Updates between weight broadcasts."""
    prefetch_batches: Annotated[Count, Field(le=256)] = 8
    """Batches fetched in one call, while the last ones train."""
    cache_gb: Annotated[NonNegative, Field(le=100_000)] | None = None
    """Decoded frames kept in the device's memory. By default up to 1 GB, or most of a GPU's."""


class EvalConfig(Section):
    episodes: Annotated[Natural, Field(le=1_000_000)] = 20
    """Episodes in an evaluation. With 0, nothing is evaluated during training."""
    epsilon: Fraction = 0.0
    """The chance of a random action in evaluation."""
    every_env_steps: Count = 5_000
    """The least gap between evaluations. Long runs widen it to spend about 5% on them."""
    max_episode_steps: Count = 27_000
    """An episode is cut off here, and counted as capped."""
    max_idle_steps: Count | None = None
    """So is one that has had neither a reward nor a new observation for this many steps."""
    env_kwargs: Kwargs = {}
    """Replace those of `env.kwargs` in evaluation. The spaces must stay the same."""


class StopConfig(Section):
    env_steps: Count | None = None
    """Stop after exactly this many agent decisions."""
    seconds: Positive | None = None
    """Stop after this much training time."""
    score: Number | None = None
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
    """A role that fails this many times in a row, before working for five minutes, ends the run."""


class MetricsConfig(Section):
    host: str = "127.0.0.1"
    """The address on which `/metrics` listens."""
    port: Annotated[Natural, Field(le=65_535)] | None = 0
    """Its port. 0 takes a free one, and null serves nothing."""
