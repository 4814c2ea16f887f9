import numpy as np
import pytest
from logs import as_json, printed, write


def test_an_effect_is_the_deviation_that_a_column_adds(tmp_path):
    random = np.random.default_rng(0)
    rows = []
    for _ in range(6000):
        large, small, idle = random.integers(2, size=3)
        amount = 100 + 40 * large + 10 * small + random.normal()
        rows.append({"y": amount, "large": f"a{large}", "small": f"b{small}", "idle": f"c{idle}"})
    log, model = write(tmp_path / "log.csv", rows), tmp_path / "model"
    as_json("train", log, "--label", "y", "--loss", "squared", "--out", model)
    effects = [column["effect"] for column in as_json("inspect", model)["columns"]]
    assert effects == pytest.approx([20, 5, 0], abs=0.5)
    assert "Effect" in printed("inspect", model)

    printed("export", model, "--out", tmp_path / "export")
    assert as_json("inspect", tmp_path / "export")["columns"][0]["effect"] is None
