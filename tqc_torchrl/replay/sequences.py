"""A `Replay` that samples sequences of consecutive steps from the ring, for recurrent networks."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, unravel_key
from torch import Tensor

from tqc_torchrl import defaults
from tqc_torchrl.errors import InputError
from tqc_torchrl.replay.ring import RingReplay
from tqc_torchrl.replay.transitions import EPISODE_INDEX, STEPS_TO_NEXT_OBSERVATION
from tqc_torchrl.rollouts import BURN_IN, FIRST_STEP, IS_INIT, LAST_STEP, SEQUENCE
from tqc_torchrl.specs import Field

# Neighboring steps are nearly redundant, so a batch holds a few steps each of many sequences.
MAX_TRANSITIONS_PER_SEQUENCE = 8


class SequenceReplay(RingReplay):
    """Each sample is a sequence of one env's steps, and K = `transitions_per_sample` evenly spaced transitions of it.

    A sequence has no padding: it runs on into the next episode, where ``is_init`` is set, and from an env's newest
    step to its oldest. The transitions are therefore uniform over the ring. Besides their ``[batch, K]`` columns, a
    batch has the observations, actions and ``is_init`` of all steps under `BURN_IN` (unless `burn_in` is 0) and
    `SEQUENCE`, and the index in the latter of each transition's `FIRST_STEP` and `LAST_STEP`, which differ if
    ``n_step > 1``. A priority belongs to the sequence that ends at its slot. `options` are those of `RingReplay`.
    """

    def __init__(
        self,
        fields: Sequence[Field],
        *arguments: Any,
        sequence_length: int = defaults.SEQUENCE_LENGTH,
        burn_in: int = defaults.BURN_IN,
        **options: Any,
    ) -> None:
        if sequence_length < 1 or burn_in < 0:
            raise InputError(f"sequence_length must be >= 1 and burn_in >= 0, got {sequence_length} and {burn_in}.")
        super().__init__(fields, *arguments, tracks_episodes=True, **options)
        self.transitions_per_sample = count = min(sequence_length, MAX_TRANSITIONS_PER_SEQUENCE)
        self._burn_in, self._step_keys = burn_in, [*(unravel_key(field.key) for field in fields), "action"]
        self._offsets = torch.arange(1 - sequence_length - burn_in, self.ring.n_step, device=self.device)
        self._first_steps = torch.arange(1, count + 1, device=self.device) * sequence_length // count - 1
        self.transition_bytes *= len(self._offsets)

    def read_batch(self, slots: Tensor) -> TensorDictBase:
        if len(self.buffer.transform):
            raise InputError("A replay buffer transform would miss the steps that the GRU reads: use an env wrapper.")
        ring, burn_in = self.ring, self._burn_in
        windows, is_oldest = ring.get_windows(slots, self._offsets)
        episode_indices = ring.columns[EPISODE_INDEX][windows]
        previous_indices = torch.cat([episode_indices[:, :1], episode_indices[:, :-1]], 1)
        is_init = is_oldest | (episode_indices != previous_indices)

        transition_slots = windows.index_select(1, burn_in + self._first_steps)
        rows = ring.read_transitions(transition_slots.view(-1))
        columns = {key: column.unflatten(0, transition_slots.shape) for key, column in rows.items()}
        columns[FIRST_STEP] = columns[LAST_STEP] = self._first_steps.expand_as(transition_slots)
        if ring.n_step > 1:
            stored_steps = ring.columns[STEPS_TO_NEXT_OBSERVATION][transition_slots]
            columns[LAST_STEP] = self._first_steps + (columns[STEPS_TO_NEXT_OBSERVATION] - stored_steps).squeeze(-1)
        for group, steps in {SEQUENCE: slice(burn_in, None), **({BURN_IN: slice(burn_in)} if burn_in else {})}.items():
            columns[group, IS_INIT] = is_init[:, steps]
            columns |= {unravel_key((group, key)): ring.columns[key][windows[:, steps]] for key in self._step_keys}
        return TensorDict(columns, batch_size=slots.shape)
