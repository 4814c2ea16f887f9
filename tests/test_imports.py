"""Rules for the import graph that import-linter's layers do not state."""

import graphlib
import re
from collections import Counter
from pathlib import Path

import grimp
import pytest

import manyhot

# Only the deep networks and several ranks need torch, and they import it when they are used.
WITHOUT_TORCH = "cli", "estimators", "serving", "evaluation", "training", "models"
IMPORTED_WHEN_USED = {
    ("manyhot.training.job", "manyhot.distributed"),
    ("manyhot.training.job", "manyhot.distributed.ranks"),
    ("manyhot.training.job", "torch"),
}
MAX_MODULES = 20


@pytest.fixture
def graph():
    """It has the imports inside functions and under TYPE_CHECKING too."""
    return grimp.build_graph("manyhot", include_external_packages=True, cache_dir=None)


def test_no_modules_import_each_other_in_a_circle(graph):
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len([*graphlib.TopologicalSorter(imports).static_order()]) == len(graph.modules)


def test_the_way_from_a_log_to_a_prediction_does_without_torch(graph):
    for importer, imported in IMPORTED_WHEN_USED:
        graph.remove_import(importer=importer, imported=imported)
    packages = [f"manyhot.{name}" for name in WITHOUT_TORCH]
    modules = {module for module in graph.modules if module.startswith(tuple(packages))}
    modules = {module for module in modules if not module.startswith("manyhot.models.deep")}
    for module in [*modules, "manyhot.models.deep.scorer"]:
        assert graph.find_shortest_chain(module, "torch") is None


def test_no_package_holds_too_many_modules(graph):
    for module in graph.modules:
        if module.startswith("manyhot"):
            children = graph.find_children(module)
            assert sum(not graph.find_children(child) for child in children) <= MAX_MODULES, module


def test_no_class_name_means_two_things():
    source = "\n".join(path.read_text() for path in Path(manyhot.__file__).parent.rglob("*.py"))
    names = Counter(re.findall(r"^class (\w+)", source, re.MULTILINE))
    assert len(names) > 100
    assert [name for name, times in names.items() if times > 1] == []
