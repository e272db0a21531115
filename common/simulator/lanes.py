"""What a __syncwarp() orders if its mask leaves lanes out, as that of a tile of 16 threads does."""

import numpy as np

from .machine import WARP, Array, Machine


class LaneClocks:
    """For each thread and each lane of its warp, the time up to which that lane's accesses are over."""

    def __init__(self, m: Machine) -> None:
        self.m = m
        self.known = np.zeros((m.blocks * m.threads // WARP, WARP, WARP), np.int32)

    def sync(self, members: Array, now: int) -> None:
        """Each active thread has met the lanes of its mask, and learns what they knew."""
        m = self.m
        masks = np.broadcast_to(members * m.active, (m.blocks, m.threads)).reshape(-1, WARP)
        for mask in np.unique(masks[masks != 0]).tolist():
            lanes, taking_part = np.flatnonzero(mask >> np.arange(WARP) & 1), masks == mask
            warps = np.flatnonzero(taking_part.any(axis=1))
            joined = self.known[np.ix_(warps, lanes)].max(axis=1, keepdims=True)
            joined[:, :, lanes] = now
            self.known[warps] = np.where(taking_part[warps, :, None], joined, self.known[warps])

    def orders(self, thread: Array, other: Array, time: Array) -> Array:
        """Whether an access at `time` by lane `other` comes before `thread`, which is numbered in the batch."""
        return time <= self.known[thread // WARP, thread % WARP, other % WARP]
