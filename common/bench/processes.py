"""Runs commands in processes of their own, under a progress display, each with its output in a log file."""

import os
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

MAX_AT_ONCE = 8


@dataclass
class Job:
    name: str
    command: Sequence[str]
    log: Path
    environment: Mapping[str, str] = field(default_factory=dict)
    status: int = 0
    seconds: float = 0.0

    def last_lines(self, count: int) -> list[str]:
        lines = self.log.read_text("utf-8", errors="replace").splitlines()
        return [line.rstrip() for line in lines if line.strip()][-count:]


def run_jobs(jobs: Sequence[Job], console: Console, parallel: bool) -> Iterator[Job]:
    """Yields the jobs in order, as they end. One that fails or crashes does not stop the rest."""
    columns = [SpinnerColumn(), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()]
    label = TextColumn("{task.description}", markup=False)
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_AT_ONCE) if parallel else 1)
    try:
        with Progress(*columns, label, console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("", total=len(jobs))
            for job, running in [(job, pool.submit(_run, job)) for job in jobs]:
                bar.update(task, description=job.name)
                running.result()
                bar.advance(task)
                yield job
    finally:
        pool.shutdown(cancel_futures=True)


def _run(job: Job) -> None:
    job.log.parent.mkdir(parents=True, exist_ok=True)
    environment = {**os.environ, "PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1", **job.environment}
    start = time.monotonic()
    with job.log.open("wb") as log:
        process = subprocess.run(job.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
    job.status, job.seconds = process.returncode, time.monotonic() - start
