"""A model that has learned broken labels beats the old one on them, and must still not pass."""

import pytest
from logs import as_json, click_rows, command, write

BREAKS = {
    "same label": lambda row, number: 0,
    "the same label": lambda row, number: int(number % 500 == 0),
    "worse than a constant": lambda row, number: 1 - row["click"],
}


def gate(new, rows, old):
    status, _, error = command("eval", new, rows, "--against", old, "--fail-if-worse")
    return status, error


@pytest.mark.parametrize("words", BREAKS)
def test_labels_that_break_at_noon_fail(tmp_path, model, words):
    rows = click_rows(3000, seed=5)
    rows[1500:] = [row | {"click": BREAKS[words](row, n)} for n, row in enumerate(rows[1500:])]
    day, latest = write(tmp_path / "day.csv", rows[:2000]), write(tmp_path / "new.csv", rows[2000:])
    assert command("train", day, "--from", model, "--out", tmp_path / "new")[0] == 0
    status, error = gate(tmp_path / "new", latest, model)
    assert (status, words in error) == (3, True)


@pytest.mark.parametrize(
    "target", ["visits --loss poisson", "price --loss squared", "pet --loss softmax"]
)
def test_every_loss_is_held_against_its_constant(tmp_path, target):
    def rows(seed, shift):
        own = [(row, (row["user"] + shift) % 3) for row in click_rows(500, seed)]
        return [row | {"visits": 5 * x, "price": 9.5 * x, "pet": "abc"[x]} for row, x in own]

    label, model = target.split()[0], tmp_path / "model"
    for name, log in {"log": rows(0, 0), "same": rows(1, 0), "other": rows(1, 1)}.items():
        write(tmp_path / name, [{"user": row["user"], label: row[label]} for row in log])
    as_json("train", tmp_path / "log", "--label", *target.split(), "--out", model)
    assert gate(model, tmp_path / "same", model) == (0, "")
    assert "worse than a constant" in gate(model, tmp_path / "other", model)[1]


def test_rows_that_the_model_has_learned_are_remarked_on_and_fail(model, log, next_log, caplog):
    assert as_json("eval", model, next_log)["already_learned"] == []
    assert as_json("eval", model, next_log, log)["already_learned"] == [str(log)]
    assert f"has learned {log}" in caplog.text
    assert gate(model, log, model)[0] == 3
