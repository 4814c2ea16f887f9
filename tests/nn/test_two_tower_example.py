import re
import runpy
from pathlib import Path


def test_the_two_tower_example_learns(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/two_tower.py"), run_name="__main__")
    assert int(re.search(r"(\d+)%", capsys.readouterr().out)[1]) > 75  # Chance is 10.
