"""How often the interval of `eval --chance` covers the true reward, over simulated logs."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import manyhot as mh
from benchmarks.common.table import Table
from manyhot.data.log import Log
from manyhot.evaluation.evaluate import evaluate
from manyhot.evaluation.options import EvalOptions

LOGS = 200
SEGMENTS, ITEMS = 20, 5
# The mean logit, the rows that each model learns, the requests of a log, and how it chose.
WORLDS = (
    (-1.5, 3_000, 2_000, "evenly"),
    (-1.5, 3_000, 5_000, "by choose"),
    (-1.5, 300, 5_000, "by choose"),
    (-5.0, 30_000, 20_000, "by choose"),
)


def candidates(segments: np.ndarray) -> pd.DataFrame:
    items = np.tile(np.arange(ITEMS), len(segments))
    return pd.DataFrame({"segment": segments.repeat(ITEMS), "item": items})


def trained(rates: np.ndarray, rows: int, random: np.random.Generator) -> mh.Classifier:
    segments, items = random.integers(SEGMENTS, size=rows), random.integers(ITEMS, size=rows)
    clicks = random.random(rows) < rates[segments, items]
    model = mh.Classifier(cross=[("segment", "item")], roles={"segment": "id", "item": "id"})
    return model.fit({"segment": segments, "item": items, "click": clicks}, "click")


def chances_of(model: mh.Classifier, segment: int) -> list[float]:
    rows, found = candidates(np.array([segment])).to_dict("records"), {}
    while len(found) < ITEMS:
        found.update([model.choose(rows)])
    return [found[item] for item in range(ITEMS)]


def offers(
    rates: np.ndarray, chances: np.ndarray, requests: int, random: np.random.Generator
) -> pd.DataFrame:
    segments = random.integers(SEGMENTS, size=requests)
    items = (chances[segments].cumsum(1) > random.random((requests, 1))).argmax(1)
    log = candidates(segments).assign(request=np.arange(requests).repeat(ITEMS))
    chosen = np.arange(requests) * ITEMS + items
    log.loc[chosen, "p"] = chances[segments, items]
    log.loc[chosen, "click"] = 1.0 * (random.random(requests) < rates[segments, items])
    return log


def coverage(level: float, rows: int, requests: int, how: str, folder: Path) -> list[str]:
    random = np.random.default_rng(0)
    rates = 1 / (1 + np.exp(-random.normal(level, 0.8, (SEGMENTS, ITEMS))))
    logger, judged = trained(rates, rows, random), trained(rates, rows, random)
    judged.save(folder / "model", overwrite=True)
    chances = np.full(rates.shape, 1 / ITEMS)
    if how == "by choose":
        chances = np.array([chances_of(logger, segment) for segment in range(SEGMENTS)])
    best = judged.decision_function(candidates(np.arange(SEGMENTS))).reshape(rates.shape).argmax(1)
    truth = rates[np.arange(SEGMENTS), best].mean()
    found = []
    for _ in range(LOGS):
        offers(rates, chances, requests, random).to_parquet(folder / "offers.parquet")
        log = Log([folder / "offers.parquet"], threads=1)
        found.append(
            evaluate(folder / "model", log, EvalOptions(group="request", chance="p"))["policy"]
        )
    covered = np.mean([x["interval"][0] <= truth <= x["interval"][1] for x in found])
    thin = np.mean([x["too_thin"] is not None for x in found])
    effective = np.median([x["effective_requests"] for x in found])
    return [
        f"{truth:.3f}",
        f"{requests:,}",
        how,
        f"{effective:,.0f}",
        f"{covered:.1%}",
        f"{thin:.0%}",
    ]


def main() -> None:
    table = Table("Reward", "Requests", "Chosen", "Effective", "Covered", "Too thin")
    with tempfile.TemporaryDirectory() as folder:
        for world in WORLDS:
            table.row(*coverage(*world, Path(folder)))


if __name__ == "__main__":
    main()
