import re

import pytest
from logs import printed, refusal

from manyhot.cli import app

COMMANDS = [command.name or command.callback.__name__ for command in app.registered_commands]


def test_version():
    assert re.fullmatch(r"manyhot \d+\.\d+\S*\n", printed("--version"))


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)])
def test_help_shows_no_python_types(command):
    shown = printed(*command, "-h")
    assert shown == printed(*command, "--help")
    assert "Usage: manyhot" in shown and not re.search(r"<\w+(\[\w+\])?>", shown)


def test_the_help_of_train_starts_with_ten_usual_options():
    shown = printed("train", "--help")
    flags = re.findall(r"^  (--[\w-]+)", shown, re.MULTILINE)
    first_panel = shown.split("Usual options:\n")[1].split("\n\n")[0]
    assert re.findall(r"^  (--[\w-]+)", first_panel, re.MULTILINE) == flags[:10]
    assert flags[:3] == ["--label", "--out", "--model"]
    assert len(flags) == len(set(flags))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("eval m log --group a --group b", "--group takes one value"),
        ("eval m log --chance p --value a=1 --value a=2", "--value is given twice"),
        ("predict m log --out=a --out b", "--out takes one value"),
        ("train log --out m --seed 1 --seed 2", "--seed takes one value"),
        ("train log --out m --shuffle --no-shuffle", "contradict"),
        ("train log --out m --role a:id --role a:time", "--role gives 'a' both"),
    ],
)
def test_no_option_is_dropped(arguments, words):
    assert words in refusal(*arguments.split())
