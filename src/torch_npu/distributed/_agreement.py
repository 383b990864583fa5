"""With TORCH_DISTRIBUTED_DEBUG=DETAIL, ranks compare their arguments before any data moves.

They talk through the store, which works whatever state the transport is in.
"""

import json
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from torch import Tensor

from torch_npu.distributed._buffers import describe


class Disagreement(RuntimeError):
    """Every rank raises this before using the transport, so the group stays usable."""


@dataclass
class Terms:
    """What one rank believes about a call."""

    alike: Sequence[Tensor] = ()  # the same on every rank
    raw: bool = False  # whether that includes their storage formats
    choices: Mapping[str, Any] = field(default_factory=dict)  # likewise the same
    sends: Mapping[int, Tensor] = field(default_factory=dict)  # by peer
    expects: Mapping[int, Tensor] = field(default_factory=dict)

    def encode(self, name: str) -> str:
        arguments = [describe(tensor, raw=self.raw) for tensor in self.alike]
        arguments += [f"{choice}={value}" for choice, value in self.choices.items()]
        sends, expects = (
            {peer: [_essence(tensor), describe(tensor)] for peer, tensor in parts.items()}
            for parts in (self.sends, self.expects)
        )
        return json.dumps([f"{name}({', '.join(arguments)})", sends, expects])


def _essence(tensor: Tensor) -> str:
    """Sizes of one do not count, and empty tensors are all alike."""
    sizes = [size for size in tensor.shape if size != 1]
    return f"{tensor.dtype}{sizes if math.prod(sizes) else 0}"


def collect(store: Any, keys: Mapping[int, str], timeout: timedelta) -> dict[int, bytes]:
    """Each rank's entry. A blocking read would lock other threads out of the store."""
    deadline, pause = time.monotonic() + timeout.total_seconds(), 1e-4
    while not store.check(list(keys.values())):
        if time.monotonic() > deadline:
            absent = [rank for rank, key in keys.items() if not store.check([key])]
            raise TimeoutError(f"ranks {absent} did not arrive within {timeout}.")
        time.sleep(pause := min(2 * pause, 0.05))
    return {rank: store.get(key) for rank, key in keys.items()}


def compare(entries: Mapping[int, str | bytes]) -> None:
    """Raise at the first difference between the encoded terms of these ranks."""
    terms = {rank: json.loads(entries[rank]) for rank in sorted(entries)}
    first = min(terms)
    for rank, (call, _, _) in terms.items():
        if call != terms[first][0]:
            raise Disagreement(
                f"the ranks disagree. Rank {first} calls {terms[first][0]}, but rank {rank} calls "
                f"{call}."
            )
    for sender, (_, sends, _) in terms.items():
        for receiver, (essence, sent) in sends.items():
            wanted, expected = terms[int(receiver)][2][str(sender)]
            if essence != wanted:
                raise Disagreement(
                    f"the ranks disagree. Rank {sender} sends {sent}, but rank {receiver} expects "
                    f"{expected}."
                )
