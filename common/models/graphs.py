"""Records an engine's launches as CUDA graphs, and replays them."""

import os
from collections.abc import Callable, Hashable

import torch

from ..bench import Unsupported
from ..kernel import is_planning

GRAPHS_VARIABLE = "KERNEL_COOKBOOK_GRAPHS"  # if it is 0, nothing is recorded: for tools that watch launches


class Graphs:
    """Runs work by name: launch by launch the first time, which also compiles it, and from then on as a graph."""

    KEPT = 16

    def __init__(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise Unsupported("CUDA graphs need a GPU; the kernels are those of the fused rung")
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()  # of temporaries, shared: no two graphs run at once

    def run(self, name: Hashable, work: Callable[[], object]) -> None:
        if name in self._graphs:
            return self._graphs[name].replay()
        work()
        if is_planning() or os.environ.get(GRAPHS_VARIABLE) == "0":
            return
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()  # recorded, not run
            finally:
                graph.capture_end()
        self._graphs[name] = graph
        if len(self._graphs) > self.KEPT:
            del self._graphs[next(iter(self._graphs))]
