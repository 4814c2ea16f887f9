"""`manyhot serve` under load: its rate beside an empty endpoint, latencies, and swaps of the model.

    python benchmarks/server.py FOLDER

FOLDER is that of train_speed.py, whose generated logs this reuses.
"""

import argparse
import json
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from criteo_log import chunks
from load import HEALTH, Result, Server, load, post, serving
from serving import candidate_requests, prepare_deep, prepare_linear
from timing import describe_machine
from train_speed import MANYHOT, run

import manyhot as mh

CONNECTIONS = 32
ROUNDS = 5
SWAPS = 20
WORKERS = 2


def rates(server: Server, singles: list[bytes]) -> None:
    def rate(requests: list[bytes]) -> float:
        return checked(load(server, requests, CONNECTIONS, lambda seconds: seconds < 0.7)).rate

    share = len(singles) // ROUNDS
    no_rows = post({"rows": []})
    rounds = [
        (rate([HEALTH]), rate([no_rows]), rate(singles[turn * share :])) for turn in range(ROUNDS)
    ]
    *others, ours = np.transpose(rounds)
    print(f"  one row: {np.median(ours):,.0f} a second")
    for name, other in zip(("/health", "no rows"), others, strict=True):
        print(f"    {np.median(ours / other):.0%} of {name}, at {np.median(other):,.0f} a second")


def latency(title: str, server: Server, requests: list[bytes]) -> None:
    result = checked(load(server, requests, 1, lambda seconds: seconds < 2))
    median, tail = np.percentile(result.latencies, [50, 99]) * 1e6
    print(f"  {title}, one at a time: median {median:,.0f} us, 99% {tail:,.0f} us")


def checked(result: Result) -> Result:
    if result.statuses.keys() != {200}:
        raise SystemExit(f"requests failed: {result.statuses}")
    return result


def megabytes(server: Server) -> float:
    """Of all the server's processes, with shared pages counted once."""
    children = Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in (server.pid, *children))
    return sum(int(text.partition("\nPss:")[2].split()[0]) for text in rollups) * 1024 / 1e6


def swaps(folder: Path, scratch: Path, rows: list[dict]) -> None:
    """Publish two exports in turn, and check every answer against the model that it names."""
    exports = [folder / "linear-export", folder / "linear-half"]
    run([*MANYHOT, "export", folder / "linear", "--out", exports[1], "--float16", "--overwrite"])
    wanted = {}
    for export in exports:
        version = json.loads(run([*MANYHOT, "inspect", export, "--json"]).output)["version"]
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
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=5_000_000)
    options = parser.parse_args()
    folder = options.folder
    prepare_linear(folder, options.rows)
    prepare_deep(folder)
    print(describe_machine())

    rows = next(chunks(100_000, seed=1)).drop_columns("label").to_pylist()
    singles = [post({"rows": [row]}) for row in rows]
    ranked = [post({"context": x, "rows": own}) for x, own in candidate_requests(rows)]
    for kind in ("linear", "deepfm"):
        print(f"\n{kind}, one worker")
        with serving(folder / f"{kind}-export") as server:
            rates(server, singles)
            latency("one row", server, singles)
            latency("500 candidates", server, ranked)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        swaps(folder, Path(scratch), rows[:2000])


if __name__ == "__main__":
    main()
