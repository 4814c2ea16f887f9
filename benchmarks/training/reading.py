"""Time and memory of reading and encoding each format alone, with no learner."""

import argparse
import time
from pathlib import Path

from benchmarks.common.criteo_log import write_logs
from benchmarks.common.memory import extra_bytes
from benchmarks.common.table import Table, bytes_text, time_text
from manyhot.data.log import Log
from manyhot.models.losses import loss_of
from manyhot.training.job import Job
from manyhot.training.options import TrainOptions
from manyhot.training.start import StartingModel


def costs_of(path: Path) -> list[str]:
    log = Log([path])
    schema = StartingModel(Job(log, TrainOptions(label="label"))).schema
    labels = loss_of(schema).label_reader(schema)

    def read() -> int:
        return sum(len(batch) for _, batch in Log([path]).read(schema, labels))

    # Untimed, this loads the kernels and brings the file into the system's cache.
    read()
    started, cpu_before = time.perf_counter(), time.process_time()
    in_flight = extra_bytes(read)
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_before
    return [time_text(seconds), time_text(cpu_seconds), bytes_text(in_flight)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    table = Table("Format", "Time", "CPU time", "Memory in flight")
    for kind, path in write_logs(parser.parse_args().rows).items():
        table.row(kind, *costs_of(path))


if __name__ == "__main__":
    main()
