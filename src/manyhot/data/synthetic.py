"""A generated click log whose true probabilities are known."""

from pathlib import Path

import numpy as np

from manyhot.arrays import Array

_USERS, _ITEMS = 50_000, 5_000
_DEVICES = {"phone": 0.2, "tablet": -0.1, "desktop": -0.4, "": 0.6}


def write_synthetic_log(path: Path, rows: int, day: int) -> tuple[Array, Array]:
    """Every day has the same users and items. Returns the true logits and the labels."""
    world, random = np.random.default_rng(0), np.random.default_rng([1, day])
    user_names, item_names = world.integers(2**32, size=_USERS), world.integers(2**63, size=_ITEMS)
    user_effects, item_effects = world.normal(0, 0.7, _USERS), world.normal(0, 0.9, _ITEMS)

    users, items = ((size ** random.random(rows) - 1).astype(int) for size in (_USERS, _ITEMS))
    devices = random.integers(len(_DEVICES), size=rows)
    visits = random.geometric(0.1, rows)
    prices = random.lognormal(3, 0.8, rows).round(2)
    logits = user_effects[users] + item_effects[items] + np.array([*_DEVICES.values()])[devices]
    logits += 0.4 * np.log(visits) - 0.7 * np.log(prices)
    labels = (random.logistic(size=rows) < logits).astype(int)

    device_names = np.array([*_DEVICES])[devices]
    columns = labels, user_names[users], item_names[items], device_names, visits, prices
    with path.open("w") as file:
        file.write("click,user,item,device,visits,price\n")
        file.writelines(map("{},{:08x},{},{},{},{}\n".format, *(x.tolist() for x in columns)))
    return logits, labels
