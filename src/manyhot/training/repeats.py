"""Keep a model from learning a file twice, as it would when a daily job is run again."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from manyhot.data.fingerprints import Fingerprint, KnownFiles, Likeness
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.models.provenance import Provenance

_THREADS = 8  # They mostly wait for storage.


class NewFiles(NamedTuple):
    """The files of a log that the model has not learned.

    Attributes:
        places: theirs among the log's sources.
        fingerprints: theirs, as a model saves them.
        skipped: the names of the others.
    """

    places: list[int]
    fingerprints: list[str]
    skipped: list[str]


def new_files(log: Log, provenance: Provenance, model: Path | None, *, skips: bool) -> NewFiles:
    """The `provenance` is that of the `model`. Unless it `skips`, all are new."""
    if not skips:
        provenance = Provenance()
    known = KnownFiles(map(Fingerprint.from_saved, provenance.fingerprints))
    begun = KnownFiles(map(Fingerprint.from_saved, provenance.partly_learned))
    # Under --label-delay files change as labels arrive, and the clock tells which rows are new.
    may_change = provenance.learned_until is not None
    sources = log.sources
    # An interrupt could not end a thread that waits for a stream.
    with ThreadPoolExecutor(_THREADS) as pool:
        examined = [*(map if log.is_stream else pool.map)(known.examine, sources)]

    found = NewFiles([], [], [])
    taken: set[str | None] = set()
    for place, (fingerprint, likeness) in enumerate(examined):
        name = sources[place].name
        if likeness is Likeness.SAME_START and not may_change:
            raise InputError(
                f"{name} begins with rows that the model in {model} has learned, "
                "and may go on with others; pass only the new rows, or --again to learn them all"
            )
        if likeness is Likeness.REWRITTEN and not may_change:
            raise InputError(
                f"{name} has changed since the model in {model} learned it, so "
                "its rows might be learned twice; leave it out or, if they are all new, give it "
                "a new name or pass --again. For labels that come late, see --label-delay"
            )
        if likeness is Likeness.SAME or (skips and fingerprint.stored in taken):
            found.skipped.append(name)
            continue
        if provenance.partly_learned and begun.examine(sources[place])[1] is not Likeness.NEW:
            raise InputError(
                f"the model in {model} has learned part of {name}, in a training that did not "
                "finish; run that command with --resume, leave the file out, or pass --again"
            )
        found.places.append(place)
        found.fingerprints.append(fingerprint.to_saved())
        if fingerprint.stored is not None:
            taken.add(fingerprint.stored)
    return found
