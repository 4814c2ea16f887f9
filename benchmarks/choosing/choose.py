"""The mean reward of `choose`, and the time of a decision, beside Vowpal Wabbit's explorers.

The values of one column of a public set become the actions, and the row's own pays. Both learners
cross the action with every column, learn after the same number of decisions, and meet the same rows
and the same luck.
"""

import argparse
import itertools
import logging
import tempfile
from dataclasses import dataclass

import numpy as np
import pandas as pd
from vowpalwabbit import Workspace

import manyhot as mh
from benchmarks.common.public_sets import files_of
from benchmarks.common.table import Table
from benchmarks.common.timing import OURS, SpeedTable, measure

EXPLORERS = (
    "--epsilon 0.05",
    "--squarecb",
    "--squarecb --gamma_scale 1000",
    "--squarecb --gamma_scale 100",
    "--cover 3",
)
PERSON = "age workclass education occupation marital_status relationship race sex hours_per_week"
WORKER = "age worker_class occupation education marital sex employer_size weeks_worked"


@dataclass(frozen=True)
class Problem:
    """The right action pays with the chance `right`, and any other with the chance `wrong`."""

    log: str
    action: str
    columns: str
    actions: int
    decisions: int = 10_000
    delay: int = 100
    right: float = 1.0
    wrong: float = 0.0
    changes_halfway: bool = False


PROBLEMS = {
    "Occupations": Problem("adult", "occupation", PERSON, 15),
    "Industries": Problem("census", "industry", WORKER, 12),
    "Airlines": Problem("flights", "carrier", "origin dest", 10),
    "Apps": Problem("avazu", "C18", "banner_pos site_id app_id device_type C15", 4, 7_000),
    "Rates near 1%": Problem("adult", "relationship", PERSON, 6, 30_000, 300, 0.025, 0.002),
    "A change halfway": Problem("adult", "marital_status", PERSON, 5, changes_halfway=True),
}


def play(problem: Problem, seed: int) -> tuple[list[dict], np.ndarray]:
    """Each decision's context, and what each of its actions would pay."""
    log = pd.read_csv(files_of(problem.log)[0], dtype=str, keep_default_na=False)
    actions = pd.Index(log[problem.action].value_counts().index[: problem.actions])
    if problem.log == "census":
        log = log[log[problem.action] != actions[0]]  # Half of its people have no work.
        actions = actions[1:]
    log = log[log[problem.action].isin(actions)].sample(problem.decisions, random_state=seed)
    right = actions.get_indexer(log[problem.action])
    if problem.changes_halfway:
        right[len(right) // 2 :] = (right[len(right) // 2 :] + 1) % len(actions)
    rates = np.where(right[:, None] == np.arange(len(actions)), problem.right, problem.wrong)
    columns = [name for name in problem.columns.split() if name != problem.action]
    contexts = log[columns].replace("[ :|]", "_", regex=True).to_dict("records")
    return contexts, np.random.default_rng(seed).random(rates.shape) < rates


class Ours:
    def __init__(self, columns: list[str], actions: int, seed: int) -> None:
        roles = dict.fromkeys([*columns, "action"], "id")
        crosses = [("action", name) for name in columns]
        self.model = mh.Classifier(cross=crosses, roles=roles, threads=1)
        self.candidates = [{"action": f"a{number}"} for number in range(actions)]
        self._random = np.random.default_rng(seed)
        self._has_learned = False

    def decide(self, context: dict) -> tuple[int, float]:
        if not self._has_learned:
            return self._random.integers(len(self.candidates)), 1 / len(self.candidates)
        return self.model.choose(self.candidates, context=context, random_state=self._random)

    def learn(self, decided: list[tuple[dict, int, float, int]]) -> None:
        rows = [context | self.candidates[action] for context, action, _, _ in decided]
        self.model.partial_fit(rows, [paid for *_, paid in decided], classes=[0, 1])
        self._has_learned = True


class Peer:
    def __init__(self, explorer: str, actions: int, seed: int) -> None:
        self.model = Workspace(f"--cb_explore_adf -q sa --quiet --random_seed {seed} {explorer}")
        self._candidates = [f"|a a{number}" for number in range(actions)]
        self._random = np.random.default_rng(seed)

    def lines(self, context: dict) -> list[str]:
        shared = " ".join(f"{name}={value}" for name, value in context.items())
        return [f"shared |s {shared}", *self._candidates]

    def decide(self, context: dict) -> tuple[int, float]:
        chances = self.model.predict(self.lines(context))
        ends = np.cumsum(chances)
        action = int(ends.searchsorted(self._random.random() * ends[-1]))
        return action, chances[action]

    def learn(self, decided: list[tuple[dict, int, float, int]]) -> None:
        for context, action, chance, paid in decided:
            lines = self.lines(context)
            lines[action + 1] = f"0:{-paid}:{chance} {lines[action + 1]}"
            self.model.learn(lines)


def mean_reward(player: Ours | Peer, contexts: list[dict], pays: np.ndarray, delay: int) -> float:
    total = 0
    for start in range(0, len(contexts), delay):
        decided = []
        for number in range(start, min(start + delay, len(contexts))):
            action, chance = player.decide(contexts[number])
            decided.append((contexts[number], action, chance, int(pays[number, action])))
        total += sum(paid for *_, paid in decided)
        player.learn(decided)
    return total / len(contexts)


def rewards(name: str, seeds: int) -> list[str]:
    problem = PROBLEMS[name]
    found = {player: [] for player in (OURS, *EXPLORERS)}
    for seed in range(seeds):
        contexts, pays = play(problem, seed)
        players = {x: Peer(x, pays.shape[1], seed) for x in EXPLORERS}
        players[OURS] = Ours([*contexts[0]], pays.shape[1], seed)
        for key, player in players.items():
            found[key].append(mean_reward(player, contexts, pays, problem.delay))
    return [f"{np.mean(each):.4f}" for each in found.values()]


def speed(name: str) -> dict[str, float]:
    """The peer gets its lines ready made, and draws no action."""
    contexts, pays = play(PROBLEMS[name], 0)
    ours, peer = Ours([*contexts[0]], pays.shape[1], 0), Peer("--squarecb", pays.shape[1], 0)
    for player in (ours, peer):
        mean_reward(player, contexts[:2000], pays, 1000)
    with tempfile.TemporaryDirectory() as saved:
        ours.model.save(saved)
        loaded = mh.Classifier.load(saved)
    own, theirs = itertools.cycle(contexts), itertools.cycle([*map(peer.lines, contexts)])
    contenders = {
        OURS: lambda: loaded.choose(ours.candidates, context=next(own)),
        "manyhot, while learning": lambda: ours.model.choose(ours.candidates, context=next(own)),
        "Vowpal Wabbit": lambda: peer.model.predict(next(theirs)),
    }
    return measure(contenders)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="0 measures only the speed.")
    options = parser.parse_args()
    logging.getLogger("manyhot").setLevel(logging.ERROR)
    if options.seeds:
        table = Table("Mean reward", OURS, *EXPLORERS)
        for name in PROBLEMS:
            table.row(name, *rewards(name, options.seeds))
    speeds = SpeedTable("One decision")
    for name in PROBLEMS:
        speeds.add(name, speed(name))


if __name__ == "__main__":
    main()
