"""Validates the members of a group, and divides them into jobs that fit the machine."""

import copy
import itertools
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import torch

from tqc_torchrl.config.schema import TQCConfig
from tqc_torchrl.config.sections import RunConfig
from tqc_torchrl.errors import InputError
from tqc_torchrl.learner.population_client import SLOT_COUNT
from tqc_torchrl.learner.population_server import MAX_REQUEST_BYTES, PopulationServer
from tqc_torchrl.objectives.loss import TQCLoss
from tqc_torchrl.processes import suppress_log_warnings
from tqc_torchrl.ranks import has_multiple_ranks
from tqc_torchrl.runtime import get_available_memory, get_cpu_count, resolve_device
from tqc_torchrl.specs import Field
from tqc_torchrl.training.learner_builder import build_learner
from tqc_torchrl.training.resources import estimate_learner_bytes
from tqc_torchrl.training.supervisor import Agent, Job
from tqc_torchrl.training.trainer import TQCTrainer

# The network and learner settings that reach the update only as tensors, or not at all.
PER_AGENT_SETTINGS = {
    *("learning_rate", "actor_learning_rate", "schedule", "schedule_frames", "weight_decay", "max_grad_norm"),
    *("gamma", "target_rate", "drop_per_critic", "huber_threshold", "random_frames", "init_policy"),
    *("initial_alpha", "target_entropy", "entropy_per_dimension", "target_bias", "drop_rate"),
}
_MAX_CONCURRENT_AGENTS = 256  # Each takes three file descriptors, of which a process often has 1,024.
_CUDA_AGENTS_PER_CORE = 4
_MAX_CPU_BATCHING_WORK, _MIN_CPU_BATCHING_AGENTS_PER_CORE = 1_000_000, 4
# Private memory besides networks and replay. Workers and unbatched CUDA agents are spawned.
_FORKED_PROCESS_BYTES, _SPAWNED_PROCESS_BYTES = 100 << 20, 1 << 30
_COMPILER_BYTES, _CUDA_CONTEXT_BYTES = 300 << 20, 1 << 30


@dataclass(frozen=True)
class Member:
    """`build_trainer` is `resume_trainer` bound to its run or, if `is_new`, `make_trainer` without its config."""

    name: str
    config: TQCConfig
    build_trainer: Callable[..., TQCTrainer]
    is_new: bool

    def create_agent(self, default_threads: int) -> Agent:
        config = replace(self.config, threads=self.config.threads or default_threads)
        return Agent(self.name, config.env, partial(self.build_trainer, config) if self.is_new else self.build_trainer)


@dataclass(frozen=True)
class _Profile:
    """What planning needs to know about a member's trainer."""

    sections: RunConfig
    device: torch.device
    fields: tuple[Field, ...]
    loss: TQCLoss  # Of any member with this `batch_key`.
    batch_key: str
    is_finished: bool
    has_device_envs: bool

    @property
    def worker_count(self) -> int:
        collection = self.sections.collection
        return (collection.workers or 0) if collection.collector == "process" else 0

    @property
    def process_bytes(self) -> int:
        return _FORKED_PROCESS_BYTES + _SPAWNED_PROCESS_BYTES * self.worker_count

    @property
    def learner_bytes(self) -> tuple[int, int]:
        return estimate_learner_bytes(self.sections, self.fields, self.loss.actor_network.box.size)

    @property
    def observation_bytes(self) -> int:
        return sum(field.size * getattr(torch, field.dtype).itemsize for field in self.fields)

    @property
    def replay_bytes(self) -> int:
        replay = self.sections.replay
        row_count = 0 if replay.buffer_storage == "disk" else min(replay.buffer_size, self.sections.collection.frames)
        return row_count * (2 * self.observation_bytes + 4 * self.loss.actor_network.box.size + 32)


def plan_jobs(members: Sequence[Member], batch_agents: bool | None) -> tuple[list[Job], Counter[str]]:
    """Return the jobs for the unfinished `members`, and the machine's resources. Writes nothing."""
    if has_multiple_ranks():
        raise InputError("A group cannot run under torchrun. Start one group for each GPU, with --device.")
    compatible: dict[str, list[tuple[Member, _Profile]]] = defaultdict(list)
    for member, profile in zip(members, _profile_members(members), strict=True):
        if not profile.is_finished:
            compatible[profile.batch_key].append((member, profile))
    devices = {"cpu", *(str(pairs[0][1].device) for pairs in compatible.values())}
    budget = Counter({device: get_available_memory(device) for device in devices})
    budget.update(cores=get_cpu_count(), agents=_MAX_CONCURRENT_AGENTS)
    jobs, core_share = [], budget["cores"] // max(1, sum(map(len, compatible.values())))
    for pairs in compatible.values():
        is_batched = _is_batching_faster(pairs[0][1], len(pairs)) if batch_agents is None else batch_agents
        # Batched agents collect on the host, and share memory through memfd_create.
        is_batched &= sys.platform == "linux" and not any(profile.has_device_envs for _, profile in pairs)
        is_batched &= pairs[0][1].sections.network.recurrent == "none"  # The GRU scan has no vmap rule.
        max_size = _get_max_batch_size([p for _, p in pairs], budget) if is_batched else 1
        job_count = math.ceil(len(pairs) / max_size)
        for batch in (pairs[index::job_count] for index in range(job_count)):
            jobs.append(_plan_batched_job(batch) if len(batch) > 1 else _plan_separate_job(*batch[0], core_share))
    for job, device in itertools.product(jobs, devices - {"cpu"}):  # Building the trainers validated host memory.
        if job.cost[device] > budget[device]:
            raise InputError(
                f"{job.agents[0].name} needs about {job.cost[device] / 1e9:,.1f} GB, but {device} has "
                f"{budget[device] / 1e9:,.1f} GB available. Lower buffer_size, batch_size or the network sizes."
            )
    return jobs, budget


def _profile_members(members: Sequence[Member]) -> list[_Profile]:
    """Build and discard a trainer for each saved run and each new combination, which validates them."""
    profiles: dict[str, _Profile] = {}
    losses: dict[str, TQCLoss] = {}
    keys = [repr(replace(member.config, seed=0, out=None)) if member.is_new else member.name for member in members]
    for key, member in zip(keys, members, strict=True):
        if key in profiles:
            continue
        try:
            device, build_trainer = resolve_device(member.config.device), member.create_agent(1).build_trainer
            # A wrapped learner is built on the CPU. Each agent logs the warnings when it builds its own trainer.
            with (
                suppress_log_warnings("tqc_torchrl"),
                closing(build_trainer(wrap_learner=lambda stepper: stepper)) as trainer,
            ):
                batch_key = _get_batch_key(trainer, device)
                loss, fields = losses.setdefault(batch_key, trainer.loss_module), tuple(trainer.policy.fields)
                flags = trainer.is_finished, trainer.rollout_source.is_device_resident
                profiles[key] = _Profile(trainer.sections, device, fields, loss, batch_key, *flags)
        except InputError as error:
            raise InputError(f"{member.name}: {error}") from error
    return [profiles[key] for key in keys]


def _get_batch_key(trainer: TQCTrainer, device: torch.device) -> str:
    """Agents with equal keys run the same operations on the same shapes, equally often."""
    sections, box = trainer.sections, trainer.loss_module.actor_network.box
    settings = vars(sections.network) | vars(sections.learner)
    replay, collection = sections.replay, sections.collection
    return repr(
        (
            {name: value for name, value in settings.items() if name not in PER_AGENT_SETTINGS},
            (sections.learner.max_grad_norm is None, replay.prioritized, replay.n_step > 1, replay.hindsight),
            (collection.frames_per_batch, collection.num_envs, collection.workers, collection.asynchronous),
            (device, trainer.policy.fields, box.shape, box.low.tolist(), box.high.tolist()),
        )
    )


def _is_batching_faster(profile: _Profile, agent_count: int) -> bool:
    """On a CPU, batching saves only start-up time and per-update overhead, which dominate for tiny networks."""
    if profile.device.type == "cuda":
        return True
    work = profile.sections.learner.batch_size * sum(parameter.numel() for parameter in profile.loss.parameters())
    return work <= _MAX_CPU_BATCHING_WORK and agent_count >= _MIN_CPU_BATCHING_AGENTS_PER_CORE * get_cpu_count()


def _get_max_batch_size(profiles: Sequence[_Profile], budget: Counter[str]) -> int:
    costs = [_estimate_batched_cost(profile) for profile in profiles]
    return max(1, min(budget[name] // amount for cost in costs for name, amount in cost.items()))


def _estimate_batched_cost(profile: _Profile) -> Counter[str]:
    network, (parameter_bytes, activation_bytes) = profile.sections.network, profile.learner_bytes
    # Tracing runs the update uncompiled, with several tensors that hold every pair of an atom and a target.
    pair_bytes = 4 * 4 * profile.sections.learner.batch_size * (network.num_critics * network.num_quantiles) ** 2
    request_bytes = SLOT_COUNT * max(
        MAX_REQUEST_BYTES, 2 * profile.sections.learner.batch_size * profile.observation_bytes
    )
    cost = Counter(agents=1, cpu=profile.process_bytes + parameter_bytes + profile.replay_bytes + 2 * request_bytes)
    cost[str(profile.device)] += parameter_bytes + activation_bytes + pair_bytes + request_bytes
    return cost


def _plan_batched_job(pairs: Sequence[tuple[Member, _Profile]]) -> Job:
    profile, cost = pairs[0][1], sum((_estimate_batched_cost(profile) for _, profile in pairs), Counter[str]())
    # Agents that wait for a GPU can share cores. On a CPU, the batched update takes them all.
    cost["cores"] = get_cpu_count() if profile.device.type == "cpu" else len(pairs) // _CUDA_AGENTS_PER_CORE
    agents = [member.create_agent(default_threads=1) for member, _ in pairs]
    return Job(agents, cost, create_server=partial(_create_server, profile, len(pairs)))


def _create_server(profile: _Profile, size: int) -> PopulationServer:
    config = profile.sections.learner
    template = build_learner(config, copy.deepcopy(profile.loss).to(profile.device), None, 0, None)  # type: ignore[arg-type]
    options = {"sends_critics": config.auto_drop, "compile": config.compile, "cuda_graph": config.cuda_graph}
    return PopulationServer(template, size, **options)


def _plan_separate_job(member: Member, profile: _Profile, core_share: int) -> Job:
    process_count, uses_cuda = 1 + profile.worker_count, profile.device.type == "cuda"
    threads = max(1, core_share // process_count)
    cost = Counter(agents=1, cores=(member.config.threads or threads) * process_count)
    if profile.has_device_envs:  # A simulator's memory is unknown, and it fills the device by itself.
        cost["agents"] = _MAX_CONCURRENT_AGENTS
    cost["cpu"] = profile.process_bytes + _COMPILER_BYTES + _SPAWNED_PROCESS_BYTES * uses_cuda
    cost[str(profile.device)] += sum(profile.learner_bytes) + _CUDA_CONTEXT_BYTES * uses_cuda
    cost[str(profile.device) if profile.sections.replay.buffer_storage == "device" else "cpu"] += profile.replay_bytes
    return Job([member.create_agent(threads)], cost, uses_cuda)
