"""Hashes that are the same on every machine and in every release, since stored runs depend on them."""

import hashlib
import json
from typing import Any


def fingerprint(value: Any) -> str:
    """Sixteen hex digits for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def mix(*numbers: int) -> int:
    """A 63-bit number, such as the seed of one step from that of the run."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()) >> 1
