"""Compiles training and prediction for an H100 on a machine with no GPU. Prints launches, host synchronisations and memory.

Needs JAX's CUDA plugin and the CUDA compiler, as `pip install ".[cuda]"` brings them.

python benchmarks/compile_for_h100.py [--rows 1000000] [--depth 6 10] [--list]
"""

import argparse
import dataclasses
import os
import re
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_autotune_level=0"

import datasets
import jax
from harness import header, row, timed
from jax.experimental import topologies

import jboost
from jboost.boosting import fit
from jboost.kernels import KERNEL_SETS

H100 = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "threads_per_core_limit": 2048,
    "core_count": 132,
    "fpus_per_core": 128,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 << 20,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80 << 30,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
    "cuda_compute_capability": "{ major: 9 }",
}


FREE_OPERATIONS = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "copy-done", "async-done"}
INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = .*? ([a-z][a-z-]*)\((.*)$", re.MULTILINE)


def make_h100_sharding():
    fields = " ".join(f"{name}: {value}" for name, value in H100.items())
    target = (
        f'gpu_device_info {{ {fields} }} platform_name: "CUDA" dnn_version_info {{ major: 9 }} device_description_str: "H100"'
    )
    topology = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def list_operations(computations, name):
    """Return the launches and host synchronisations on the shortest path through a computation of the optimised HLO.

    That is the path of a smooth loss: the cheapest branch of a conditional, and one iteration of a loop.
    """
    launches = []
    synchronisations = []
    for instruction, operation, attributes in INSTRUCTION.findall(computations[name]):
        if operation == "conditional":
            branches = re.findall(r"%([\w.-]+)", attributes[re.search(r"(branch|true)_computations?=", attributes).start() :])
            paths = [min((list_operations(computations, branch) for branch in branches), key=lambda path: len(path[0]))]
            synchronisations.append(instruction)
        elif operation == "while":
            condition, body = (re.search(rf"{key}=%([\w.-]+)", attributes)[1] for key in ("condition", "body"))
            trip_count = re.search(r'"known_trip_count":{"n":"(\d+)"', attributes)
            callees = [body] * int(trip_count[1]) if trip_count else [condition, body, condition]
            paths = [list_operations(computations, callee) for callee in callees]
            synchronisations += [] if trip_count else [instruction] * 2
        elif operation == "call":
            paths = [list_operations(computations, re.search(r"to_apply=%([\w.-]+)", attributes)[1])]
        else:
            paths = []
            launches += [] if operation in FREE_OPERATIONS or '"AllocateBuffer"' in attributes else [instruction]
        for inner_launches, inner_synchronisations in paths:
            launches += inner_launches
            synchronisations += inner_synchronisations
    return launches, synchronisations


def list_round_operations(program):
    """Return the launches and host synchronisations of one iteration of a chunk's loop over rounds."""
    text = program.as_text()
    computations = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*{\n(.*?)^}", text, re.MULTILINE | re.DOTALL))
    entry = computations[re.search(r"^ENTRY %(\S+)", text, re.MULTILINE)[1]]
    ((condition, body),) = re.findall(r" while\(.*condition=%([\w.-]+), body=%([\w.-]+)", entry)
    launches, synchronisations = list_operations(computations, body)
    return launches + list_operations(computations, condition)[0], [*synchronisations, condition]


def capture_chunk(loss, data, **params):
    """Return the function that `train` would compile for its rounds on an NVIDIA GPU, and its arguments."""
    with (
        mock.patch.dict(os.environ, JBOOST_KERNELS="gpu"),
        mock.patch.object(fit, "on_shards", side_effect=StopIteration) as call,
    ):
        try:
            jboost.train(loss, data, n_estimators=100, progress=False, **params)
        except StopIteration:
            (function, backend, [(inputs, *arguments)]), static_args = call.call_args
    static_args["plan"] = dataclasses.replace(static_args["plan"], backend=dataclasses.replace(backend, family="cuda"))
    binned = dataclasses.replace(inputs.binned, store=KERNEL_SETS["cuda"].convert_bins(inputs.binned.store))
    return lambda *args: function(*args, **static_args), (inputs._replace(binned=binned), *arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--depth", type=int, nargs="+", default=[6, 10])
    parser.add_argument("--list", action="store_true", help="name each launch and synchronisation")
    options = parser.parse_args()
    sharding = make_h100_sharding()

    def report(name, function, args, *, is_chunk):
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), args)
        seconds, program = timed(lambda: jax.jit(function).lower(*shapes).compile())
        memory = program.memory_analysis()
        operations = list_round_operations(program) if is_chunk else ()
        megabytes = [round(size / 2**20) for size in (memory.argument_size_in_bytes, memory.temp_size_in_bytes)]
        row(name, *(map(len, operations) if is_chunk else ("", "")), *megabytes, round(seconds))
        for names in operations if options.list else ():
            print(*names)

    X, y, *_ = datasets.synthetic(options.rows, 28)
    header("Program", "Launches", "Host synchronisations", "Arguments, MB", "Temporaries, MB", "Compile, s")
    for depth in options.depth:
        report(f"A round at depth {depth}", *capture_chunk("logistic", (X, y), max_depth=depth), is_chunk=True)
    model = jboost.train("logistic", (X[:1000], y[:1000]), n_estimators=100, progress=False)
    os.environ["JBOOST_KERNELS"] = "cuda"
    report("Predicting 100 trees", jboost.Model.predict, (model, X), is_chunk=False)


if __name__ == "__main__":
    main()
