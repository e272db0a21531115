"""The processes of a distributed recipe: joins those of torchrun or starts local ones, and moves their tensors."""

import io
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..kernel import is_planning

# gloo sees at once that a rank is gone, so it can wait out a slow download. NCCL knows only by its timeout.
GLOO_TIMEOUT, NCCL_TIMEOUT = timedelta(minutes=30), timedelta(seconds=45)
GRACE_SECONDS = 3.0  # for rank 0 to report a fault that all ranks have met
NCCL_VARIABLE = "KERNEL_COOKBOOK_NCCL"  # if it is 0, ranks always use gloo
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}


class Ranks:
    """This process among the others. Every rank must make the same calls in the same order."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.rank, self.count = device, dist.get_rank(), dist.get_world_size()
        self.exchanges = self.bytes_exchanged = 0  # the tensors' sizes, once summed or gathered
        gpus = self.collect(str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None)
        self.gpus = len(set(gpus) - {None})
        has_nccl = dist.is_nccl_available() and os.environ.get(NCCL_VARIABLE) != "0"  # Windows has none
        self.backend = "nccl" if has_nccl and self.gpus == self.count else "gloo"  # it refuses a shared GPU
        self._group = dist.new_group(backend="nccl", timeout=NCCL_TIMEOUT) if self.backend == "nccl" else None
        self._carrier = device if self.backend == "nccl" else torch.device("cpu")

    def all_reduce(self, x: Tensor) -> None:
        """Replaces x by its sum over the ranks: the same bits on each."""
        if not is_planning():
            carried = x.to(self._carrier)
            with _noticing_losses():
                dist.all_reduce(carried, group=self._group)
            x.copy_(carried)
            self._tally(x.nbytes)

    def all_gather(self, x: Tensor) -> Sequence[Tensor]:
        """Every rank's x, all of one shape."""
        parts = torch.empty((self.count, *x.shape), dtype=x.dtype, device=self._carrier)
        if not is_planning():
            with _noticing_losses():
                dist.all_gather(list(parts), x.to(self._carrier), group=self._group)
            self._tally(parts.nbytes)
        return list(parts.to(x.device))

    def collect(self, value: Any) -> list[Any]:
        """Every rank's Python value. It also waits for the slowest rank."""
        values = [value] * self.count
        if not is_planning():
            with _noticing_losses():
                dist.all_gather_object(values, value)
        return values

    def _tally(self, size: int) -> None:
        self.exchanges += 1
        self.bytes_exchanged += size


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def run_on_ranks(work: Callable[[], int], count: int) -> int:
    """Runs work() on every rank, and gives this one's exit status. Only rank 0 prints, unless another fails.

    Outside torchrun this process becomes rank 0 of `count`. They start sooner if nothing has asked for a GPU yet.
    """
    if under_torchrun():
        return _be_rank(work, int(os.environ["LOCAL_RANK"]))
    os.environ.update(LOOPBACK)
    context: Any = multiprocessing.get_context("fork" if _can_fork() else "spawn")
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        others = [context.Process(target=_follow, args=(work, rank, count, store)) for rank in range(1, count)]
        for process in others:
            process.start()
        finished = threading.Event()
        threading.Thread(target=_watch, args=([p.sentinel for p in others], finished), daemon=True).start()
        status = 1
        try:
            status = _be_rank(work, 0, init_method=store, rank=0, world_size=count)
        finally:
            finished.set()
            for process in others:
                process.join(0 if status else None)
                process.kill()
                process.join()
    return status


def _can_fork() -> bool:
    """A forked process need not import torch again, but has no GPU if its parent has so much as counted them."""
    if sys.platform != "linux" or torch.cuda.is_initialized():
        return False
    probe = multiprocessing.get_context("fork").Process(target=lambda: os._exit(torch.cuda._is_in_bad_fork()))
    probe.start()
    probe.join()
    return probe.exitcode == 0


def _be_rank(work: Callable[[], int], local_rank: int, **meeting: Any) -> int:
    torch.set_num_threads(1)  # the ranks share the cores
    dist.init_process_group("gloo", timeout=GLOO_TIMEOUT, **meeting)
    os.environ["LOCAL_RANK"] = str(local_rank)
    status = work() if dist.get_rank() == 0 else _quietly(work)
    if status == 0:
        with _noticing_losses():
            dist.barrier()  # no rank leaves while another is at work, so one that does has failed
        dist.destroy_process_group()
    return status


def claim_gpu() -> None:
    """Makes this rank's GPU the current one. With more ranks than GPUs, some share."""
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def _quietly(work: Callable[[], int]) -> int:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as complaints:
        try:
            status = work()
        except Exception:
            traceback.print_exc()
            status = 1
    if status:
        time.sleep(GRACE_SECONDS)
        print(f"rank {dist.get_rank()}: {complaints.getvalue().strip() or 'failed'}", file=sys.stderr, flush=True)
    return status


def _follow(work: Callable[[], int], rank: int, count: int, store: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches all ranks, and rank 0 ends the others
    parent: Any = multiprocessing.parent_process()
    threading.Thread(target=_watch, args=([parent.sentinel], threading.Event()), daemon=True).start()
    sys.exit(_be_rank(work, rank, init_method=store, rank=rank, world_size=count))


def _watch(sentinels: list[int], finished: threading.Event) -> None:
    """Ends this process soon after one of those ends, even from inside a collective or a long kernel."""
    if sentinels and wait(sentinels) and not finished.wait(3 * GRACE_SECONDS):
        print("error: a rank has ended early, and the others cannot go on", file=sys.stderr, flush=True)
        os._exit(2)


@contextmanager
def _noticing_losses() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise ConnectionError(f"a rank has ended early or cannot be reached: {cause}") from None
