#!/usr/bin/env python3
"""Mocks mpirun or srun, and the ranks that it would start.

It appends its arguments to the file $MOCK_LOG. A step of size n takes 12 / n ms of GEMMs, 4 / n of attention, n - 1 of
all-reduces and 1 of other work, times the batch. Size n's logits are n / 4. $MOCK_PLAN is a JSON object:

    "fail": {"SIZE" or "SIZE CASE": error message}    "hang": SIZE    "cores": CORE_COUNT
    "overrides": {"SIZE": [keys that replace those of a result, for each successive run; the last one repeats]}

--exact doubles the time of the GEMMs.
"""

import json
import os
import re
import struct
import sys
import time
from pathlib import Path


def make_bench_line(case, size, ranks, cores, is_exact):
    batch = int(case.split(":")[1])
    parts = {"products": 12 / size, "attention": 4 / size, "all_reduce": ranks - 1, "waiting": 0, "other": 1}
    parts["products"] *= 2 if is_exact else 1
    ms = sum(parts.values()) * batch
    rank = {"host": "<i>node</i>", "device": "CPU", "cores": "0", "threads": max(1, cores // ranks)}
    rank |= {"shares_device": ranks > cores, "weight_bytes": 2**30 // size, "kv_bytes": 2**24 * batch // size}
    rank |= {"peak_memory_bytes": rank["weight_bytes"] + rank["kv_bytes"] + 2**25}
    return {
        "case": case,
        "ms": ms,
        "p10_ms": 0.9 * ms,
        "p90_ms": 1.2 * ms,
        "breakdown_ms": {name: part * batch for name, part in parts.items()},
        "ranks": [rank | {"busy_ms": 3 if index == 0 else 1} for index in range(ranks)],
        "dtype": "f32",
        "transport": "mock",
        "versions": {"mpi": "mock 1"},
        "bytes_per_second": 1e9,
        "flops_per_second": 1e9,
    }


def find_number_after(flag, arguments):
    found = re.search(rf"\0(?:{flag})(\d+)", "\0".join(arguments))
    return found and int(found[1])


def main():
    arguments = [Path(sys.argv[0]).name, *sys.argv[1:]]
    plan = json.loads(os.environ.get("MOCK_PLAN", "{}"))
    ranks = find_number_after("-np\0|--ntasks=", arguments)
    size = find_number_after("--shard-of=", arguments) or ranks
    log_path = Path(os.environ["MOCK_LOG"])
    with log_path.open("a") as log:
        hostfile = Path(arguments[arguments.index("--hostfile") + 1]) if "--hostfile" in arguments else None
        hosts = hostfile and hostfile.read_bytes().decode()
        print(json.dumps({"command": " ".join(arguments), "hosts": hosts, "size": size}), file=log)
    launches = map(json.loads, log_path.read_text().splitlines())
    run_index = sum(launch["size"] == size and " bench " in launch["command"] for launch in launches) - 1
    overrides = plan.get("overrides", {}).get(str(size), [{}])
    if plan.get("hang") == size:
        log_path.with_name("hanging").touch()
        time.sleep(600)

    if "logits" in arguments:
        Path(arguments[arguments.index("-o") + 1]).write_bytes(bytes(128) + struct.pack("3f", 0, size / 4, 1))
    print("NCCL INFO a line that is no result")
    for case in filter(re.compile("(decode|prefill):").match, arguments):
        for key in (str(size), f"{size} {case}"):
            if key in plan.get("fail", {}):
                sys.exit(plan["fail"][key])
        line = make_bench_line(case, size, ranks, plan.get("cores", 8), "--exact" in arguments)
        print(json.dumps(line | overrides[min(run_index, len(overrides) - 1)]), flush=True)


if __name__ == "__main__":
    main()
