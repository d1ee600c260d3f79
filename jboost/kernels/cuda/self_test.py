"""Decides whether the CUDA kernels may run on a GPU: `comparison.py` must pass there, once for each GPU model and software.

The comparison runs in a child process, since a bad memory access would make the GPU unusable for the process that caused it.
"""

import functools
import json
import os
import subprocess
import sys
import warnings
from typing import Any

from jboost.cache import Entry
from jboost.kernels.cuda.launch import describe_platform

_COMMAND = (sys.executable, "-m", "jboost.kernels.cuda.comparison")
_TIMEOUT_SECONDS = 300


def _run_comparison(device: Any) -> bytes:
    """Return the names of the kernels that differ from XLA's, as JSON."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "JAX_PLATFORMS": "cuda",
        "JAX_CUDA_VISIBLE_DEVICES": str(device.local_hardware_id),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # this process already holds most of the memory
    }
    process = subprocess.run(_COMMAND, env=environment, capture_output=True, timeout=_TIMEOUT_SECONDS, check=True)
    return process.stdout.splitlines()[-1]


def _find_failure(device: Any) -> str | None:
    entry = Entry("cuda_self_test", describe_platform(device))
    if (report := entry.read()) is None:
        try:
            report = _run_comparison(device)
        except subprocess.CalledProcessError as error:  # not cached: the cause, such as a lack of memory, may be temporary
            return f"their self-test ended with code {error.returncode}: {error.stderr.decode(errors='replace').strip()[-300:]}"
        except (subprocess.TimeoutExpired, OSError) as error:
            return f"their self-test did not finish: {error}"
        entry.write(report)
    mismatches = json.loads(report)
    return f"{', '.join(mismatches)} differed from XLA's results in their self-test" if mismatches else None


@functools.cache
def verify_cuda_kernels(device: Any) -> bool:
    """Return whether the kernels are correct on `device`, and warn if they are not."""
    if (failure := _find_failure(device)) is not None:
        warnings.warn(
            f"jboost cannot use its CUDA kernels on {device.device_kind} ({failure}). It falls back to the XLA kernels, which "
            "give the same results more slowly. Set JBOOST_KERNELS=gpu to silence this warning.",
            RuntimeWarning,
            stacklevel=2,
        )
    return failure is None
