"""What the hardware costs. Profiles are fixed data, so that every rank reaches the same plan."""

import dataclasses

MiB = 1 << 20


@dataclasses.dataclass(frozen=True)
class Link:
    latency: float  # seconds per collective
    bandwidth: float  # bytes per second that one rank can send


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

    def link(self, span: int) -> Link:
        """The link of a mesh axis whose groups each reach over `span` consecutive ranks."""
        return self.inside_node if span <= self.ranks_per_node else self.between_nodes


PROFILES = {
    "cpu": Profile(6e10, 6e10, 1e10, Link(5e-4, 1e9), Link(5e-4, 1e9), 8, False, 8 * MiB, 128 * MiB),
    "a100": Profile(19.5e12, 312e12, 2.039e12, Link(1e-5, 300e9), Link(3e-5, 25e9), 8, True, 64 * MiB, 1024 * MiB),
    "h100": Profile(67e12, 989e12, 3.35e12, Link(1e-5, 450e9), Link(3e-5, 50e9), 8, True, 128 * MiB, 1024 * MiB),
}
