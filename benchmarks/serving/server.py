"""`manyhot serve` under load: its rate beside `/health`, latencies, and swaps of the model."""

import argparse
import json
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import manyhot as mh
from benchmarks.common.criteo_log import chunks
from benchmarks.common.folders import GENERATED
from benchmarks.common.processes import manyhot
from benchmarks.common.server_load import HEALTH, Result, Server, load, post, serving
from benchmarks.common.table import Table, time_text
from benchmarks.serving._models import ROWS, candidate_requests, deep_model, exported, linear_model

CONNECTIONS = 32
ROUNDS = 5
SWAPS = 20
WORKERS = 2


def rates(server: Server, singles: list[bytes]) -> list[str]:
    """Requests of one row a second, and their share of the rate of `/health`."""

    def rate(requests: list[bytes]) -> float:
        return checked(load(server, requests, CONNECTIONS, lambda seconds: seconds < 0.7)).rate

    share = len(singles) // ROUNDS
    rounds = [(rate([HEALTH]), rate(singles[turn * share :])) for turn in range(ROUNDS)]
    health, ours = np.transpose(rounds)
    return [f"{np.median(ours):,.0f}", f"{np.median(ours / health):.0%}"]


def latency(server: Server, requests: list[bytes]) -> list[str]:
    """The median and the 99th percentile, for one request at a time."""
    result = checked(load(server, requests, 1, lambda seconds: seconds < 2))
    return [time_text(seconds) for seconds in np.percentile(result.latencies, [50, 99])]


def checked(result: Result) -> Result:
    if result.statuses.keys() != {200}:
        raise SystemExit(f"requests failed: {result.statuses}")
    return result


def megabytes(server: Server) -> float:
    """Of all the server's processes, with shared pages counted once."""
    children = Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in (server.pid, *children))
    return sum(int(text.partition("\nPss:")[2].split()[0]) for text in rollups) * 1024 / 1e6


def swaps(model: Path, scratch: Path, rows: list[dict]) -> None:
    """Publish two exports in turn, and check every answer against the model that it names."""
    exports = [exported(model), exported(model, "--float16")]
    wanted = {}
    for export in exports:
        version = manyhot("inspect", export)["version"]
        wanted[version] = mh.Classifier.load(export).predict_proba(rows)[:, 1]
    live, link = scratch / "live", scratch / "link"
    wrong, versions = [], []

    def publish(swap: int) -> None:
        # Files of its own, so that a model which is kept too long shows in the memory.
        fresh = shutil.copytree(exports[swap % 2], scratch / str(swap))
        link.symlink_to(fresh.name)
        link.replace(live)
        if swap > 1:
            shutil.rmtree(scratch / str(swap - 2))

    def check(number: int, body: bytes) -> None:
        answer = json.loads(body)
        versions.append(answer["model"])
        if abs(answer["predictions"][0] - wanted[answer["model"]][number]) > 1e-12:
            wrong.append(number)

    def swap_all(server: Server) -> list[float]:
        sizes = []
        for swap in range(1, SWAPS + 1):
            publish(swap)
            while set(versions[-500:]) != {[*wanted][swap % 2]}:
                time.sleep(0.05)
            time.sleep(0.4)
            sizes.append(megabytes(server))
        return sizes

    publish(0)
    requests = [post({"rows": [row]}) for row in rows]
    with serving(live, "--workers", str(WORKERS)) as server, ThreadPoolExecutor(1) as pool:
        swapping = pool.submit(swap_all, server)
        result = load(server, requests, CONNECTIONS, lambda _: not swapping.done(), check)
    failed = result.statuses.total() - result.statuses[200]
    print(f"\n{SWAPS} swaps, {WORKERS} workers, {result.statuses.total():,} requests")
    print(f"  {failed} failed, {len(wrong)} wrong, slowest {max(result.latencies) * 1e3:.0f} ms")
    print("  MB after every second swap:", *(f"{size:.0f}" for size in swapping.result()[1::2]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=ROWS)
    models = {"linear": linear_model(parser.parse_args().rows), "deepfm": deep_model()}
    rows = next(chunks(100_000, seed=1)).drop_columns("label").to_pylist()
    singles = [post({"rows": [row]}) for row in rows]
    ranked = [post({"context": x, "rows": own}) for x, own in candidate_requests(rows)]
    rate_headings = "Requests a second", "Of `/health`"
    table = Table("One worker", *rate_headings, "One row", "99%", "500 candidates", "99%")
    for kind, model in models.items():
        with serving(exported(model)) as server:
            cells = rates(server, singles) + latency(server, singles) + latency(server, ranked)
        table.row(kind, *cells)
    with tempfile.TemporaryDirectory(dir=GENERATED) as scratch:
        swaps(models["linear"], Path(scratch), rows[:2000])


if __name__ == "__main__":
    main()
