"""Quotas."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Quota:
    """What a namespace may book. A resource that it does not name has no guarantee and no limit."""

    guarantee: dict[str, float]
    limit: dict[str, float]
    used: dict[str, float]
    """What the namespace has booked now."""
