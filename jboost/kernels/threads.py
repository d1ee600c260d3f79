"""The number of threads that this process may use."""

import contextlib
import functools
import os
from pathlib import Path, PurePosixPath
from typing import Any

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def _read_quota(directory: Path, file_names: tuple[str, ...]) -> int | None:
    """A cgroup's CPU quota in cores, rounded down so that no thread is throttled while others wait for it."""
    with contextlib.suppress(OSError, ValueError):  # cgroup v2 writes "max" for no quota, and v1 writes -1
        quota, period = map(int, " ".join((directory / name).read_text() for name in file_names).split())
        if quota > 0:
            return max(quota // period, 1)
    return None


@functools.cache
def _read_cgroup_quotas() -> tuple[int, ...]:
    """The CPU quotas of this process's cgroup and of its ancestors."""
    try:
        memberships = [line.split(":", 2) for line in _CGROUP_MEMBERSHIP.read_text().splitlines()]
    except OSError:
        return ()
    quotas = []
    for _, controllers, cgroup_path in memberships:
        cgroup = PurePosixPath(cgroup_path.lstrip("/"))
        for path in (cgroup, *cgroup.parents):
            if not controllers:
                quotas.append(_read_quota(_CGROUP_ROOT / path, ("cpu.max",)))
            elif "cpu" in controllers.split(","):
                quotas.append(_read_quota(_CGROUP_ROOT / "cpu" / path, ("cpu.cfs_quota_us", "cpu.cfs_period_us")))
    return tuple(quota for quota in quotas if quota is not None)


def _count_usable_cores() -> int:
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min((core_count, *_read_cgroup_quotas()))


def resolve_thread_count(n_jobs: Any = None) -> int:
    """As in XGBoost, CPU affinity and cgroup quotas limit every count, and OMP_NUM_THREADS limits all but a positive `n_jobs`.

    joblib and Dask set OMP_NUM_THREADS in their worker processes.
    """
    n_jobs = -1 if n_jobs is None else n_jobs
    if not hasattr(n_jobs, "__index__") or n_jobs == 0:
        raise ValueError(f"n_jobs is {n_jobs!r}. Pass a number of threads, or None or -1 for every core.")
    core_count = _count_usable_cores()
    if n_jobs > 0:
        return min(int(n_jobs), core_count)
    openmp_limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # a list has one entry per nesting level
    if openmp_limit.isdecimal() and int(openmp_limit) > 0:
        core_count = min(core_count, int(openmp_limit))
    return max(core_count + 1 + int(n_jobs), 1)
