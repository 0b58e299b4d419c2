"""Everything that can be checked before a run costs anything."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from qfleet.capacity import machine, memory
from qfleet.capacity.footprint import Footprint, Sizes
from qfleet.capacity.survey import survey
from qfleet.runs.roles import Role
from qfleet.runs.table_settings import TableSettings
from qfleet.user_code import trust
from qfleet_actors.envs import open_env, staying_put
from qfleet_actors.probe import Probe, find_spec, probe
from qfleet_core import gpus
from qfleet_core.config import Config
from qfleet_core.config_sections import EnvConfig, StopConfig
from qfleet_core.errors import BadInputError
from qfleet_core.saved_policy import PolicyInfo, Provenance, TableInfo
from qfleet_core.sizing import cache_misfit
from qfleet_core.spec import Spec

_MOST_EVALUATION_ENVS = 32
_NORMALISER_KEYS = {
    "NormalizeObservation": "standardise_observations",
    "NormalizeReward": "scale_values",
}


@dataclass(frozen=True)
class Plan:
    """A config that is known to fit its environment and its machines."""

    config: Config
    spec: Spec
    replay_budget_bytes: int
    cores: int
    """Of this machine, or of the whole cluster, at launch."""
    code: Provenance = field(default_factory=Provenance)
    sizes: Sizes = field(default_factory=Sizes)
    table: TableSettings | None = None
    """For a table's run, in place of the config's network and stop conditions."""

    def policy_info(self, env_steps: int = 0, score: float | None = None) -> PolicyInfo:
        config = self.config
        return PolicyInfo(
            env=config.env,
            spec=self.spec,
            network=TableInfo(bins=self.table.bins) if self.table else config.network,
            eval=config.eval,
            env_steps=env_steps,
            score=score,
            code=self.code,
            envs_at_once=min(config.actors.envs_per_actor, _MOST_EVALUATION_ENVS),
        )

    @property
    def role_bytes(self) -> dict[Role, int]:
        """The most memory that one process of each role needs. A replay's is that of one shard."""
        roles = Footprint(self.config, self.spec, self.sizes).roles
        return roles | {"replay": roles["replay"] + self.replay_budget_bytes // self.config.shards}

    @property
    def evaluates_in_training(self) -> bool:
        """A simulator that allows one instance is evaluated only once its actor has let it go."""
        return self.config.eval.episodes > 0 and not self.spec.habits.alone

    @property
    def notices(self) -> list[str]:
        """What the trial of the environment has changed."""
        name, habits = self.config.env.id, self.spec.habits
        if habits.alone:
            return [
                f"Only one instance of {name} can exist at a time, so the actor plays one, and "
                "evaluation waits for the end. Give each its own port or files to have more."
            ]
        if habits.own_process and self.config.env.own_process is None:
            return [
                f"Each instance of {name} gets a process, because they share state, change the "
                "working folder or are slow."
            ]
        return []

    def learner_threads(self, cores: int, taken: Iterable[float] = ()) -> int:
        """The cores that the other roles leave it. An MLP is fastest on one."""
        if self.config.learner.threads or self.config.network.kind == "mlp":
            return self.config.learner.threads or 1
        return max(1, round(cores - sum(taken) + 0.1))

    def sealed(self) -> "Plan":
        """With the user's local code as it is now, signed."""
        return replace(self, code=trust.sealed(self.policy_info()).code)


def check_env(config: Config, serial: bool = False) -> Probe:
    """Plays a few steps, and checks the config against what they show."""
    found = probe(config.env, config.chunk_frames, serial)
    for wrapper in found.left_to_network:
        if not getattr(config.network, key := _NORMALISER_KEYS[wrapper]):
            raise BadInputError(
                f"qfleet does the work of {wrapper} in the network, so that every actor and "
                f"policy has the same statistics. Set network.{key}=true."
            )
    if config.env.life_loss_ends_return and not found.has_lives:
        raise BadInputError(
            f'env.life_loss_ends_return=true needs info["lives"], which {config.env.id} lacks.'
        )
    if kwargs := config.eval.env_kwargs:
        _check_evaluation(config.env.with_kwargs(kwargs), found.spec, kwargs)
    _check_network(config, found.spec)
    return found


def _fitted(config: Config, found: Probe) -> Config:
    """With one instance in all, if the environment allows no more."""
    if not found.spec.habits.alone:
        return config
    if config.actors.first_count > 1:
        raise BadInputError(
            f"Only one instance of {config.env.id} can exist at a time, even in two processes. "
            "Set actors.count=1, or give each instance its own port or files."
        )
    if (stop := config.stop).score is not None and stop == StopConfig(score=stop.score):
        raise BadInputError(
            f"stop.score={stop.score:g} alone would never end the run: only one instance of "
            f"{config.env.id} can exist, so it is evaluated at the end. Set stop.env_steps too."
        )
    one = {"count": 1, "envs_per_actor": 1, "chunk_steps": config.chunk_steps}
    return config.model_copy(update={"actors": config.actors.model_copy(update=one)})


def plan_local(config: Config, found: Probe, serial: bool) -> Plan:
    """Checks a run whose roles all live on this machine."""
    config = _fitted(config, found)
    devices = {"learner.device": config.learner.device, "actors.device": config.actors.device}
    wanting = {key: device for key, device in devices.items() if device != "cpu"}
    has_card = bool(wanting) and gpus.has_card()
    for key, device in wanting.items():
        if device == "cuda" and not has_card:
            raise BadInputError(f"{key}=cuda needs a GPU, but no GPU is visible. Set {key}=cpu.")
    seen = survey(config.network, found.spec, has_card, may_load_torch=serial)
    if seen.gpu_fault:
        raise BadInputError(gpus.refusal(*next(iter(wanting.items())), seen.gpu_fault))
    sizes = Sizes(seen.network, found.chunk_bytes, has_card and "learner.device" in wanting)
    run = Footprint(config, found.spec, sizes, serial)
    if sizes.learner_has_gpu and (
        misfit := cache_misfit(config, found.spec, seen.gpu_bytes - run.update_bytes)
    ):
        raise BadInputError(misfit)
    replay_bytes = memory.replay_budget(run, machine.free_memory_bytes(), Footprint.local_bytes)
    return Plan(config, found.spec, replay_bytes, machine.cores(), sizes=sizes)


def plan_cluster(
    config: Config, found: Probe, home_memory_bytes: int, cores: int, *, has_gpu: bool = False
) -> Plan:
    """Checks the replay against the node that it will share with the learner and the evaluator.

    `has_gpu` says that Ray will give the learner one. The learner itself checks that card.
    """
    config = _fitted(config, found)
    seen = survey(config.network, found.spec, wants_gpu=False, may_load_torch=False)
    sizes = Sizes(seen.network, found.chunk_bytes, has_gpu or config.learner.device == "cuda")
    run = Footprint(config, found.spec, sizes)
    replay_bytes = memory.replay_budget(run, home_memory_bytes, Footprint.home_bytes)
    return Plan(config, found.spec, replay_bytes, cores, sizes=sizes)


def _check_evaluation(env: EnvConfig, trained: Spec, kwargs: object) -> None:
    try:
        with staying_put(env.id), open_env(env.suiting(trained.habits)) as made:
            spec = find_spec(made, env)
    except BadInputError as error:
        raise BadInputError(f"eval.env_kwargs={kwargs} cannot be used. {error}") from error
    if spec != trained:
        raise BadInputError(
            f"eval.env_kwargs={kwargs} changes the spaces of {env.id}: training has {trained}, "
            f"and evaluation {spec}. One network must play both."
        )


def _check_network(config: Config, spec: Spec) -> None:
    network = config.network
    if network.is_own:
        from qfleet_core import own_network

        own_network.check(network, spec, config.learner.batch_size)
    if not network.has_torso:
        return
    if not spec.images:
        raise BadInputError(
            f"network.kind={network.kind} needs images, but {config.env.id} has {spec}. "
            "Set network.kind=mlp, or start from the vector preset."
        )
    leaf = min(spec.images, key=lambda each: min(spec.images[each][1:]))
    side = min(spec.images[leaf][1:])
    for _, kernel, stride in network.convolutions if network.kind == "cnn" else ():
        if kernel > side:
            raise BadInputError(
                f"network.convolutions={[list(layer) for layer in network.convolutions]} do not "
                f"fit images of shape {leaf.shape}. Use smaller kernels or strides, such as "
                "[[16,3,1]]."
            )
        side = (side - kernel) // stride + 1
