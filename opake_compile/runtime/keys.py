"""The keys of the noise that a rule draws with `oc.gaussian`."""

from __future__ import annotations

import hashlib
import json
import secrets
from collections.abc import Sequence

import torch
import torch.distributed as dist

from opake_compile.runtime.leaves import Leaves


def _derived(*parts: int | str) -> bytes:
    """A key that shares nothing with the key of any other list of parts."""
    return hashlib.sha256(json.dumps(["opake_compile.gaussian", *parts]).encode()).digest()


class Keys:
    """A new key for each step and call. The leaf and its substream go into the cipher's nonce."""

    def __init__(self, seed: int | None) -> None:
        self._seed = seed
        self._shared: str | None = None
        self._taken = 0

    def for_step(
        self, calls: Sequence[int | str], step: int, leaves: Leaves
    ) -> dict[int | str, bytes]:
        """The key of each call."""
        assert all(type(call) is int for call in calls), "a pass's stream was given no key"
        if self._seed is not None:
            return {call: _derived(int(self._seed), step, call) for call in calls}
        if not leaves.sharded:
            return {call: secrets.token_bytes(32) for call in calls}
        self._shared, self._taken = self._shared or _agreed_on(leaves), self._taken + 1
        return {call: _derived(self._shared, self._taken, call) for call in calls}


def _agreed_on(leaves: Leaves) -> str:
    """Entropy that the processes of a mesh share, so that replicas stay equal."""
    sharded = [leaf for leaf in leaves.items if leaf is not None and leaf.sharding]
    words = torch.tensor(list(secrets.token_bytes(32)), device=sharded[0].device)
    for mesh in dict.fromkeys(leaf.sharding.mesh for leaf in sharded if leaf.sharding):
        for group in mesh.get_all_groups():
            dist.all_reduce(words, group=group)
    return bytes((words % 256).tolist()).hex()
