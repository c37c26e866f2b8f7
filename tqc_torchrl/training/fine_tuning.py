"""Initializes a new run from the checkpoint of its `init_from` run, which is only read."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from tqc_torchrl.config.schema import TQCConfig
from tqc_torchrl.envs.factory import EnvFactory
from tqc_torchrl.errors import InputError
from tqc_torchrl.interfaces import Replay
from tqc_torchrl.objectives.loss import TQCLoss
from tqc_torchrl.persistence.checkpoints import load_checkpoint
from tqc_torchrl.persistence.policy_file import load_initial_policy, read_policy_header
from tqc_torchrl.persistence.replay_migration import rename_legacy_keys
from tqc_torchrl.persistence.run_directory import RunDirectory
from tqc_torchrl.ranks import RankGroup
from tqc_torchrl.replay.sharding import split_ring_state
from tqc_torchrl.specs import Field
from tqc_torchrl.training.saved_run import load_loss_state

_NETWORK_COMPONENTS = {"actor", "critic", "backbone"}
# Entries of the loss's state dict that hold settings, or the returns of unfinished episodes.
_UNINHERITED_PREFIXES = ("_value_estimator.", "_target_entropy", "alpha_init", "reward_scale._extra_state")


class RunInitializer:
    """Loads the networks and the replay of `config.init_from`. It is also one of the new trainer's callbacks."""

    def __init__(
        self, config: TQCConfig, factory: EnvFactory, component_names: Collection[str], ranks: RankGroup
    ) -> None:
        assert config.init_from is not None
        self._config, self._factory, self._source = config, factory, RunDirectory(config.init_from)
        saved_names, path = self._source.read_manifest()["custom_components"], self._source.path
        for name in sorted(_NETWORK_COMPONENTS & (set(saved_names) ^ set(component_names))):
            requirement = "with" if name in saved_names else "without"
            raise InputError(f"init_from {path} was trained {requirement} a custom {name}=, so this run must be too.")
        if config.init_replay and "replay_buffer" in {*saved_names, *component_names}:
            raise InputError("init_replay requires the built-in replay in both runs, not replay_buffer=.")
        if (checkpoint := load_checkpoint(self._source.checkpoints)) is None:
            raise InputError(
                f"init_from {path} has no checkpoint, and so no critics. init_policy loads an actor alone."
            )
        self._loss_state, self._frames = checkpoint["loss"], checkpoint["frames"]
        self._tuned_drop = (checkpoint["drop_tuner"] or {}).get("drop")
        self._replay_state: dict[str, Any] | None = None
        self._deferred_replay: Replay | None = None
        self.demonstration_count = self.transition_count = 0
        if config.init_replay:
            self._read_replay_state(checkpoint.get("replay") or {}, ranks)

    def load_networks(self, loss: TQCLoss) -> None:
        """Load the actor, critics, targets and normalizers, and alpha unless `initial_alpha` is set."""
        self._validate_spaces(loss)
        load_initial_policy(self._source.path, loss.actor_network, self._factory.box)  # Validates the action bounds.
        prefixes = (*_UNINHERITED_PREFIXES, *["log_alpha"] * (self._config.initial_alpha is not None))
        state = {name: value for name, value in self._loss_state.items() if not name.startswith(prefixes)}
        state |= {name: value for name, value in loss.state_dict().items() if name.startswith(prefixes)}
        load_loss_state(loss, state, self._source.path)
        if self._config.auto_drop and self._tuned_drop is not None:
            loss.top_quantiles_to_drop_per_net = self._tuned_drop
        self._loss_state = {
            name: value.clone() for name, value in loss.state_dict().items() if name.startswith("target_")
        }

    def restore_targets(self, loss: TQCLoss) -> None:
        """Call this after constructing the target updater, which copies the critics into their targets."""
        loss.load_state_dict(loss.state_dict() | self._loss_state)
        self._loss_state = {}

    def load_replay(self, replay: Replay) -> None:
        """Load the saved transitions. Demonstrations that `replay` already holds replace the saved ones."""
        if (state := self._replay_state) is None:
            return
        if len(replay):
            own, start = replay.state_dict(), state["demonstration_count"]
            state["columns"] = {
                key: torch.cat([column, state["columns"][key][start:].to(column.dtype)])
                for key, column in own["columns"].items()
                if key in state["columns"]
            }
            state["demonstration_count"], self.demonstration_count = own["demonstration_count"], 0
        if self._config.buffer_storage == "disk":  # Its files belong in the run directory, which does not exist yet.
            self._deferred_replay = replay
        else:
            replay.load_state_dict(state)
            self._replay_state = None

    def on_train_start(self, trainer: Any) -> None:
        """Report what was loaded, and save it, so that resuming never needs the `init_from` run."""
        if self._deferred_replay is not None and self._replay_state is not None:
            self._deferred_replay.load_state_dict(self._replay_state)
            self._replay_state = None
        trainer.progress.print_message(self._format_report(trainer.loss_module))
        trainer.save_checkpoint()

    def _read_replay_state(self, state: dict[str, Any], ranks: RankGroup) -> None:
        config, path = self._config, self._source.path
        rename_legacy_keys(state, self._factory.fields)
        if not state.get("columns"):
            raise InputError(f"init_replay is set, but {path} has no stored transitions.")
        if config.hindsight and not self._source.read_config().hindsight:
            raise InputError(f"hindsight needs the episode ends in the replay of {path}, which was trained without it.")
        self.demonstration_count = state["demonstration_count"]
        self.transition_count = int(state["write_counts"].clamp_max(state["time_capacity"]).sum())
        if self.transition_count > (config.buffer_size or 0):
            raise InputError(f"{path} has {self.transition_count:,} transitions, more than buffer_size.")
        # Priorities reflect the old task's TD errors.
        state = {name: value for name, value in state.items() if name not in ("priorities", "max_td_error")}
        self._replay_state = split_ring_state(state, ranks.size)[ranks.rank] if ranks.size > 1 else state

    def _validate_spaces(self, loss: TQCLoss) -> None:
        """Equal tensor shapes are not enough: two observation fields of one size could be swapped."""
        header, factory = read_policy_header(self._source.last_policy), self._factory
        fields_by_key = {field.key: field for field in factory.fields}
        fields = [fields_by_key[key] for key in loss.actor_network.in_keys if key in fields_by_key]
        action_shape = factory.box.shape if header.network is None else header.network.shape
        for subject, saved, current in (
            ("observes", _describe_fields(header.fields), _describe_fields(fields)),
            ("has actions of shape", list(action_shape), list(factory.box.shape)),
        ):
            if saved != current:
                raise InputError(
                    f"init_from {self._source.path} {subject} {saved}, but {factory.name} {subject} {current}."
                )

    def _format_report(self, loss: TQCLoss) -> str:
        config = self._config
        parts = ["the actor", f"{loss.num_qvalue_nets} critics and their targets"]
        parts += ["the observation normalizer"] * bool(config.normalize_observations)
        parts += ["the reward scale"] * (loss.reward_scale is not None)
        parts += [f"alpha {float(loss.alpha):.3g}"] * (config.initial_alpha is None)
        parts += [f"{self.transition_count:,} transitions"] * config.init_replay
        parts += [f"{self.demonstration_count:,} demonstration transitions"] * bool(self.demonstration_count)
        return f"Loaded from {self._source.path} at frame {self._frames:,}: {', '.join(parts)}."


def _describe_fields(fields: Sequence[Field]) -> str:
    # A TorchRL env and a Gymnasium env give the same field different keys, but the same name.
    descriptions = [f"{field.name} {field.dtype}{list(field.shape)}" for field in fields]
    for index, field in enumerate(fields):
        if field.counts:
            descriptions[index] += f" with {list(field.counts)} values from {list(field.starts)}"
    return ", ".join(descriptions)
