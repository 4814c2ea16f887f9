"""A generated log of a shop's impressions, with a column of each role."""

import numpy as np
import pandas as pd

IDS = ["user", "item", "country", "device"]
# The columns of single values, which every peer can read.
PLAIN = [*IDS, "price", "visits"]
_USERS, _ITEMS, _WORDS = 400_000, 30_000, 2_000
_DAY = 86_400


def shop_log(rows: int) -> pd.DataFrame:
    """Its labels are `click`, `action` of four classes, and the count `bought`."""
    random = np.random.default_rng(rows)

    def skewed(size: int, *shape: int) -> np.ndarray:
        return (size ** random.random((rows, *shape))).astype(np.int64)

    def joined(numbers: np.ndarray, form: str, separator: str) -> list[str]:
        lengths = random.integers(1, numbers.shape[1] + 1, rows).tolist()
        pairs = zip(numbers.tolist(), lengths, strict=True)
        return [separator.join(map(form.format, row[:length])) for row, length in pairs]

    users = skewed(_USERS)
    items = skewed(_ITEMS)
    prices = random.lognormal(3, 1, rows).round(2)
    logits = np.sin(users) + np.cos(items) - 0.5 * np.log(prices) + random.logistic(size=rows)
    seconds = np.sort(random.integers(30 * _DAY, size=rows)).astype("m8[s]")
    return pd.DataFrame(
        {
            "click": (logits > 0).astype(int),
            "action": np.digitize(logits, [-2, 0, 1]) + 1,
            "bought": random.poisson(np.exp(np.minimum(logits, 3) / 2)),
            "user": [f"customer-{number * 7919:012x}" for number in users.tolist()],
            "item": [f"i{number}" for number in items.tolist()],
            "country": [f"c{number}" for number in skewed(150).tolist()],
            "device": random.choice(["phone", "tablet", "desktop"], rows),
            "price": prices,
            "visits": random.geometric(0.05, rows),
            "time": (np.datetime64("2025-03-01") + seconds).astype(str),
            "seen": joined(skewed(_ITEMS, 9), "i{}", "|"),
            "query": joined(skewed(_WORDS, 4), "word{}", " "),
        }
    )
