import numpy as np
from logs import read, write

from manyhot.models.linear.priors import sliding_lists


def test_a_history_slides_and_a_few_common_tags_do_not(tmp_path):
    random = np.random.default_rng(0)
    films = [f"f{n}" for n in random.integers(5000, size=420)]
    rows = [
        {
            "click": n % 2,
            "tags": "|".join(random.choice([*"abcd"], 3, replace=False)),
            "seen": "|".join(films[n : n + 20]),
        }
        for n in range(400)
    ]
    schema, batch = read(write(tmp_path / "log.csv", rows), label="click")
    assert [column.role for column in schema.columns] == ["multi", "multi"]
    assert sliding_lists(batch, schema) == [1]
    assert sliding_lists(batch.take(random.permutation(400)), schema) == []
