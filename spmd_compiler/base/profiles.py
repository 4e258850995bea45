"""What the hardware costs. Profiles are fixed data, so that every rank reaches the same plan."""

import dataclasses
import math
import os
from typing import Any

from spmd_compiler.base import stored
from spmd_compiler.base.errors import SpmdError

MiB = 1 << 20
HOP = 0.2  # the share of a link's latency that each further rank of a ring adds

_MAY_BE_ZERO = ("_bytes", "latency", "interference")


def _check_numbers(record: Any) -> None:
    for field in dataclasses.fields(record):
        value, least = getattr(record, field.name), 0 if field.name.endswith(_MAY_BE_ZERO) else math.ulp(0)
        accepted = {float: (int, float), int: (int,), bool: (bool,)}.get(field.type, (Link,))  # type: ignore[arg-type]
        if type(value) not in accepted or (field.type in (int, float) and not least <= value < math.inf):
            raise ValueError(f"{field.name} cannot be {value!r}")


@dataclasses.dataclass(frozen=True)
class Link:
    latency: float  # seconds for a collective of two ranks
    bandwidth: float  # bytes per second that one rank can send

    def __post_init__(self) -> None:
        _check_numbers(self)


@dataclasses.dataclass(frozen=True)
class Profile:
    flops: float  # per second and rank, in float32
    half_flops: float  # the same in 16-bit types
    memory_bandwidth: float  # bytes per second
    inside_node: Link
    between_nodes: Link
    ranks_per_node: int
    native_collectives: bool  # False: build them from all-to-all, which is faster on gloo
    bucket_bytes: int
    keep_gathered_bytes: int
    interference: float = 0.15  # the share of a transfer's time that compute loses meanwhile
    attention_efficiency: float = 0.79  # its rate of arithmetic, over that of a matrix product

    def __post_init__(self) -> None:
        _check_numbers(self)
        if self.interference > 1:
            raise ValueError(f"interference cannot be {self.interference!r}")

    @property
    def device_type(self) -> str:
        """Whose kernels and fusion are predicted. Only NCCL is best used by its own collectives, so that tells."""
        return "cuda" if self.native_collectives else "cpu"

    def link(self, ranks: int, span: int, ring: bool) -> Link:
        """For groups of `ranks` that each reach over `span` consecutive ranks.

        The ranks of a ring that share a node pool their network cards. In an all-to-all each has only its own.
        """
        near, far = self.inside_node, self.between_nodes
        slowest = near if span <= self.ranks_per_node else far
        if not (ring and self.native_collectives):
            return Link(slowest.latency * max(math.log2(ranks), 1), slowest.bandwidth)
        together = ranks if span <= self.ranks_per_node else max(self.ranks_per_node * (ranks - 1) // (span - 1), 1)
        nodes = math.ceil(ranks / together)
        hops = near.latency * (ranks - nodes) + far.latency * (nodes - 1)
        pooled = min(slowest.bandwidth * together, max(near.bandwidth, slowest.bandwidth))
        return Link((1 - HOP) * slowest.latency + HOP * hops, pooled)

    def save(self, path: str | os.PathLike) -> None:
        stored.write(path, "profile", dataclasses.asdict(self))

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> Profile:
        links: dict[str, Any] = {name: Link(**fields[name]) for name in ("inside_node", "between_nodes")}
        stock = PROFILES["h100" if fields["native_collectives"] else "cpu"]  # for what was not yet measured
        added = {name: getattr(stock, name) for name in ("interference", "attention_efficiency")}
        return Profile(**added | fields | links)


PROFILES = {
    "cpu": Profile(6e10, 6e10, 1e10, Link(5e-4, 1e9), Link(5e-4, 1e9), 8, False, 8 * MiB, 128 * MiB, 0.25, 0.6),
    "a100": Profile(15e12, 215e12, 1.83e12, Link(1e-5, 243e9), Link(3e-5, 25e9), 8, True, 64 * MiB, 1024 * MiB),
    "h100": Profile(51e12, 685e12, 3e12, Link(1e-5, 365e9), Link(3e-5, 50e9), 8, True, 128 * MiB, 1024 * MiB),
    "h200": Profile(51e12, 685e12, 4.3e12, Link(1e-5, 365e9), Link(3e-5, 50e9), 8, True, 128 * MiB, 2048 * MiB),
    "b200": Profile(61e12, 1560e12, 7.2e12, Link(1e-5, 730e9), Link(3e-5, 50e9), 8, True, 128 * MiB, 2048 * MiB),
}

ProfileArgument = str | os.PathLike | Profile


def find_profile(given: ProfileArgument | None, device_type: str) -> Profile:
    """By its name, or from a file that `spmd-compiler calibrate` wrote."""
    if isinstance(given, Profile):
        return given
    if (name := str(given or ("cpu" if device_type == "cpu" else "h100"))) in PROFILES:
        return PROFILES[name]
    if not os.path.exists(os.path.expanduser(name)):
        raise SpmdError(f"the profile {name!r} is neither a file nor one of {', '.join(PROFILES)}")
    with stored.reading(name, "profile") as fields:
        return Profile.from_dict(fields)
