"""A minimal capturable `Replay`, which lets stepper tests run without collecting rollouts."""

import torch
from helpers import make_random_batch
from tensordict import TensorDict


class TensorReplay:
    is_capturable, is_prioritized, buffer = True, False, None

    def __init__(self, row_count=64, device="cpu"):
        self.rows = make_random_batch(1000).to(device)
        self.columns = dict(self.rows.items(include_nested=True, leaves_only=True))
        self.size = torch.zeros((), dtype=torch.int64, device=device)
        self.row_count = 0
        self.extend(make_random_batch(row_count))

    def __len__(self):
        return self.row_count

    def extend(self, rows):
        self.rows[self.row_count : self.row_count + len(rows)] = rows.to(self.size.device)
        self.row_count += len(rows)
        self.size.fill_(self.row_count)

    def gather_batch(self, random_integers):
        index = random_integers % self.size
        return TensorDict({key: column[index] for key, column in self.columns.items()}, index.shape)

    def sample_batch(self, batch_size, generator):
        return self.gather_batch(torch.randint(2**62, (batch_size,), generator=generator, device=generator.device))
