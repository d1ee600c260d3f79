"""Timing, memory and tables, for all benchmarks."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

THREADS = len(os.sched_getaffinity(0))


def timed(function, repeats=1):
    """The least time of several calls, and the last result."""
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - began)
    return min(seconds), result


def warm(function, repeats=1):
    """Like `timed`, after a call that compiles."""
    function()
    return timed(function, repeats)


def megabytes(field="VmHWM"):
    """This process's peak resident memory, or with "VmRSS" its present one."""
    return (
        next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field)) / 1024
    )


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def log_loss(probability, y):
    if probability.ndim == 1:
        probability = np.stack([1 - probability, probability], axis=1)
    return -np.log(probability[np.arange(len(y)), y.astype(int)].astype(float).clip(1e-15)).mean()


def row(*cells):
    """A line of a Markdown table."""
    print(
        "| " + " | ".join(f"{cell:.5g}" if isinstance(cell, float | np.floating) else str(cell) for cell in cells) + " |",
        flush=True,
    )


def header(*names):
    print()
    row(*names)
    row(*["---"] * len(names))
