import re
import runpy
from pathlib import Path

import numpy as np
import pytest

GENRES, FILMS_PER_GENRE = 10, 30


def write_log(path, rows, random):
    """Each user likes the films of one genre, which the model is never told."""
    users = random.integers(100, size=rows)
    films = users[:, None] % GENRES + GENRES * random.integers(FILMS_PER_GENRE, size=(rows, 4))
    lines = [
        f"1,u{user},film {own[0]},{'|'.join(f'film {x}' for x in own[1 : 1 + user % 4])}"
        for user, own in zip(users, films, strict=True)
    ]
    path.write_text("\n".join(["label,user,movie,history", *lines]))
    return str(path)


@pytest.mark.filterwarnings("ignore")
def test_the_two_tower_example_learns_and_onnx_runtime_agrees(tmp_path, monkeypatch, capsys):
    random = np.random.default_rng(0)
    logs = [write_log(tmp_path / name, 2000, random) for name in ("train.csv", "test.csv")]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["two_tower.py", *logs, "--epochs", "4"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/two_tower.py"), run_name="__main__")
    recall, popular, gap = map(float, re.findall(r"\d\.[\de+-]+", capsys.readouterr().out))
    assert recall > 0.7 and popular < 0.3 and gap < 1e-4


def test_the_sasrec_example_learns_what_follows_an_item(tmp_path, monkeypatch, capsys):
    """Each user walks along a ring of 200 items, so only the order tells the next one."""
    starts = np.random.default_rng(0).integers(200, size=500)
    for name, times in (("train.csv", range(5, -1, -1)), ("test.csv", [6])):
        lines = [f"u{u},i{(x + t) % 200},{t}" for t in times for u, x in enumerate(starts)]
        (tmp_path / name).write_text("\n".join(["user,item,time", *lines]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["sasrec.py", "train.csv", "test.csv", "--epochs", "8"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/sasrec.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > 0.8
