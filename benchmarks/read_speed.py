"""CPU time and memory of reading and encoding alone, with no learner. It runs on Linux.

    python benchmarks/read_speed.py LOG

LOG has a column named `label`, as the logs of `train_speed.py` do.
"""

import argparse
import re
import resource
import time
from pathlib import Path

from timing import describe_machine

from manyhot.data.log import Log
from manyhot.models.losses import loss_of
from manyhot.training.job import Job
from manyhot.training.options import TrainOptions
from manyhot.training.start import StartingModel

_RESET_PEAK_MEMORY = "5"


def megabytes(name: str) -> float:
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024e-6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    path = parser.parse_args().log
    log = Log([path])
    schema = StartingModel(Job(log, TrainOptions(label="label"))).settle_columns()
    labels = loss_of(schema).label_reader(schema)
    # Untimed, these load the kernels and bring the file into the system's cache.
    next(Log([path], threads=1).read(schema, labels))
    with path.open("rb") as file:
        while file.read(1 << 20):
            pass

    Path("/proc/self/clear_refs").write_text(_RESET_PEAK_MEMORY)
    memory, before = megabytes("VmRSS"), resource.getrusage(resource.RUSAGE_SELF)
    started = time.perf_counter()
    rows = sum(len(batch) for _, batch in log.read(schema, labels))
    seconds, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF)
    print(describe_machine())
    print(
        f"{path.name}: {rows:,} rows in {seconds:.2f} s, "
        f"user {after.ru_utime - before.ru_utime:.2f} s, "
        f"system {after.ru_stime - before.ru_stime:.2f} s, "
        f"{megabytes('VmHWM') - memory:.0f} MB in flight"
    )


if __name__ == "__main__":
    main()
