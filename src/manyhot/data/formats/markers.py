"""Refuse folders whose files are not just their rows, by the names that their writers leave."""

import re
from collections.abc import Iterable

from manyhot.data.formats.listing import NAMES_COLUMN, Listing, Place
from manyhot.errors import InputError

# A table with a log of its own keeps deleted and unfinished rows among its files. It is known by a
# folder, which may have to hold a name of some pattern, or else by a pattern for its own names.
_TABLES_BY_FOLDER = {
    "_delta_log": ("a Delta Lake table", None),
    ".hoodie": ("a Hudi table", None),
    "metadata": ("an Iceberg table", r".*\.metadata\.json(\.gz)?"),
    "snapshot": ("a Paimon table", r"snapshot-\d+"),
    "_versions": ("a Lance table", None),
    "_spark_metadata": ("the output of a Spark stream", None),
}
_DUCKLAKE_FILE = re.compile(r"ducklake-.*\.parquet")
_HIVE_CHANGES = re.compile(r"(delete_)?delta_\d{7}_\d{7}.*")
# Each of these holds the whole table as it once was.
_HIVE_BASE = re.compile(r"base_\d{7}.*")
# Hadoop's and Spark's jobs move their files out of this folder one by one, and then delete it.
_WORK_FOLDER = "_temporary"
_DATABRICKS_START = re.compile(r"_started_(\d+)")
_UNFINISHED_FILE = re.compile(r".*\.(_COPYING_|tmp|inprogress|partial|crdownload|filepart)")
_SOUGHT = {name: inner is not None for name, (_, inner) in _TABLES_BY_FOLDER.items()}


def check_folder(folder: Listing) -> None:
    """For a folder whose files are about to be read."""
    _refuse_table(folder)
    if marker := _unfinished_job(folder):
        raise InputError(
            f"{folder.name} holds {marker}, so a job is still writing it or has failed; "
            f"wait for the job, or delete {marker} and the files that the job has left"
        )


def check_finished(name: str) -> None:
    if _UNFINISHED_FILE.fullmatch(name):
        raise InputError(
            f"{name} is named as a file that is still being written; wait for its writer, "
            "or else rename or delete it"
        )


def check_folders_of_files(folders: Iterable[Place]) -> None:
    """For those of files that were named one by one, as a shell does for `table/*.parquet`."""
    for folder in folders:
        check_folder(folder.glance(_SOUGHT | {_WORK_FOLDER: False}))


def check_folders_above(folders: Iterable[Place]) -> None:
    """A partition is as stale as its table, and Iceberg keeps them all in `data`."""
    tables: dict[tuple[str, ...], Place] = {}
    for folder in folders:
        while folder.parts and _may_be_within_table(folder.parts[-1]):
            folder = folder.parent
            tables[folder.parts] = folder
    for table in tables.values():
        _refuse_table(table.glance(_SOUGHT))


def _may_be_within_table(name: str) -> bool:
    patterns = NAMES_COLUMN, _HIVE_BASE, _HIVE_CHANGES
    return name == "data" or any(pattern.fullmatch(name) for pattern in patterns)


def _refuse_table(folder: Listing) -> None:
    if kind := _table_kind(folder):
        raise InputError(
            f"{folder.name} is {kind}, whose files also hold rows that its own log has "
            "deleted or replaced; export its present rows as Parquet"
        )


def _table_kind(folder: Listing) -> str | None:
    names = folder.names
    for name, (kind, inner) in _TABLES_BY_FOLDER.items():
        if inner is None and name in names:
            return kind
        within = folder.folders[name].names if name in folder.folders else ()
        if inner is not None and any(re.fullmatch(inner, x) for x in within):
            return kind
    if any(map(_DUCKLAKE_FILE.fullmatch, names)):
        return "a DuckLake table"
    bases = [name for name in names if _HIVE_BASE.fullmatch(name)]
    if len(bases) > 1 or any(map(_HIVE_CHANGES.fullmatch, names)):
        return "a transactional Hive table"
    return None


def _unfinished_job(folder: Listing) -> str | None:
    """The name that shows one."""
    names = set(folder.names)
    if _WORK_FOLDER in names:
        return _WORK_FOLDER
    for name in sorted(names):
        if (job := _DATABRICKS_START.fullmatch(name)) and f"_committed_{job[1]}" not in names:
            return name
    return None
