"""The result type of all checks."""

from typing import Literal, NamedTuple

Kind = Literal[
    "api", "non-finite", "seed", "time limit", "reward", "next observation", "action", "hidden state", "rows"
]


class Finding(NamedTuple):
    """`is_fault` is True for a demonstrated error, and False for a heuristic that a correct env can also trigger."""

    kind: Kind
    is_fault: bool
    message: str

    def __str__(self) -> str:
        return f"{'Fault' if self.is_fault else 'Suspicion'} ({self.kind}): {self.message}"
