"""Saved models hold only IDs, so no rule may ever read a cell otherwise."""

import datetime
import json

import pytest
from data.features.corpus import CASES, NAMED_CASES, PINNED, features_of

from manyhot.data.cells import cells_of
from manyhot.data.features.classes import ManyClasses
from manyhot.data.features.rules import (
    ALL_RULES,
    RULES_OF_VERSION,
    Rule,
    named_rules,
    rule_names,
)
from manyhot.data.features.schema import Column, Schema
from manyhot.data.log import Log
from manyhot.data.selection import Layout

FEATURES = json.loads(PINNED.read_text())


@pytest.mark.parametrize("name", NAMED_CASES)
def test_each_cell_keeps_its_ids(tmp_path, name):
    rule, settings, log = NAMED_CASES[name]
    pinned = FEATURES[name]
    for version, rules in RULES_OF_VERSION.items():
        assert features_of(log, tmp_path, rules=rules, **settings) == pinned[f"version {version}"]
    assert features_of(log, tmp_path, **settings) == pinned["with its rule"]
    without = ALL_RULES & ~named_rules([rule])
    assert features_of(log, tmp_path, rules=without, **settings) != pinned["with its rule"]


def test_every_rule_that_makes_ids_has_its_cells():
    assert named_rules(CASES) == ALL_RULES & ~Rule.TIME_ORDER & ~Rule.CLASS_CODES


@pytest.mark.parametrize("rules", [*RULES_OF_VERSION.values(), ALL_RULES])
def test_rules_come_back_by_their_names(rules):
    assert named_rules(rule_names(rules)) == rules


def test_a_model_that_merged_two_codes_still_takes_both():
    cells = cells_of(["1.10", "0101"], ["y"], "log")
    classes = ManyClasses(("1.1", "101"), RULES_OF_VERSION[2])
    assert classes.read(cells, "y", cells.records < 0).tolist() == [0, 1]


def test_the_parts_of_a_time_share_no_id(tmp_path):
    start = datetime.datetime(2024, 1, 1)
    times = (start + datetime.timedelta(hours=hour) for hour in range(0, 24 * 366, 5))
    log = "y,x\n" + "".join(f"1,{time}\n" for time in times)
    (path := tmp_path / "log").write_text(log)
    column = Column("x", "time", has_months=True)
    schema = Schema(("y",), None, (column,), (), Layout("table", ("y", "x")), "logistic")
    ids = {id_ for _, batch in Log([path]).read(schema) for id_ in batch.ids.tolist()}
    assert len(ids) == 168 + 24 + 7 + 12 + 1
