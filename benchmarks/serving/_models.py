"""The models and requests that the scripts share. Models of an earlier run are reused."""

from pathlib import Path

from benchmarks.common.criteo_log import write_logs
from benchmarks.common.folders import GENERATED
from benchmarks.common.processes import MANYHOT, VW_LEARNING, run

ROWS, DEEP_ROWS = 5_000_000, 200_000
CANDIDATES, CONTEXT_COLUMNS = 500, 30


def _made(name: str, *command: object) -> Path:
    """The command ends with the option that names its result."""
    path = GENERATED / name
    if not path.exists():
        run([*command, path])
    return path


def linear_model(rows: int) -> Path:
    log = write_logs(rows)["tsv"]
    return _made(f"linear-{rows}", *MANYHOT, "train", log, "--label", "label", "--out")


def deep_model() -> Path:
    log = write_logs(DEEP_ROWS)["tsv"]
    options = "--label", "label", "--model", "deepfm", "--epochs", 1
    return _made("deepfm", *MANYHOT, "train", log, *options, "--out")


def peer_model(rows: int) -> Path:
    return _made(f"model-{rows}.vw", *VW_LEARNING, "-d", write_logs(rows)["vw"], "-f")


def exported(model: Path, *options: str) -> Path:
    name = f"{model.name}-export{''.join(options)}"
    return _made(name, *MANYHOT, "export", model, *options, "--out")


def candidate_requests(rows: list[dict]) -> list[tuple[dict, list[dict]]]:
    """Contexts of the first columns of a row, each with candidates that have the other columns."""
    requests = []
    for start in range(0, len(rows), CANDIDATES):
        items = [[*row.items()] for row in rows[start : start + CANDIDATES]]
        own = [dict(pairs[CONTEXT_COLUMNS:]) for pairs in items]
        requests.append((dict(items[0][:CONTEXT_COLUMNS]), own))
    return requests
