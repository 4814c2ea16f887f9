"""Save small models of the present format version, for later releases to open.

    PYTHONPATH=tests python tests/saved/write.py

It writes only what the version's folder lacks. The files of a released version never change.
"""

import json
import os
import pickle
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import torch
from logs import click_rows, command, predictions, printed, write
from purchases import lists_of, purchases, train
from saved.models import (
    CLICK,
    IDS,
    MODELS,
    NETWORK_IDS,
    UNFINISHED,
    layers,
    outputs,
    requests,
    step,
)

import manyhot as mh
from manyhot.checkpoint.manifest import FORMAT_VERSION

VERSION = Path(__file__).parent / f"version-{FORMAT_VERSION}"
# It is written from within, so that no model names a folder of the machine that wrote it.
FOLDER = Path()
LOG, LONG_LOG = FOLDER / "log.csv", FOLDER / "long-log.csv"


def rows():
    for n, row in enumerate(click_rows(24)):
        yield row | {
            "user": row["user"] % 4,
            "at": f"{2022 + n % 3}-03-04 {n % 2:02}:30",
            "item": f"a-rather-long-name-{n % 3}",
            "seen": "|".join(f"a-rather-long-name-{k}" for k in range(n % 4)),
            "words": f"a:{n % 2 * 9} b c:d",
        }


def write_model(name, scratch):
    is_export = name.endswith("export")
    printed("train", LOG, *MODELS[name], "--out", scratch if is_export else FOLDER / name)
    if is_export:
        printed("export", scratch, "--out", FOLDER / name, "--float16")
    return predictions(FOLDER / name, LOG).tolist()


def write_unfinished(name, scratch):
    """Returns the predictions of an unbroken run. The checkpoint is zipped, being mostly zeros."""
    training = "train", LONG_LOG, *UNFINISHED[name.removeprefix("unfinished-")], "--resume"
    printed(*training, "--out", scratch / "whole")
    replace, saves = Path.replace, []

    def stop_after_second_save(draft, manifest):
        saves.append(replace(draft, manifest))
        if len(saves) == 2:
            raise KeyboardInterrupt

    with mock.patch.object(Path, "replace", stop_after_second_save):
        assert command(*training, "--out", scratch / "stopped")[0] == 130
    shutil.make_archive(FOLDER / name, "zip", scratch / "stopped")
    return predictions(scratch / "whole", LONG_LOG)[:24].tolist()


def write_layers(name, scratch):
    model, optimizer = layers()
    step(model, optimizer, IDS[::2])
    if name == "layers":
        mh.save(FOLDER / name, model, optimizer)
    else:
        states = model.state_dict(), optimizer.state_dict()
        torch.save(states if name == "state-dicts" else (model, optimizer), FOLDER / f"{name}.pt")
        step(model, optimizer, IDS)
    return [out.tolist() for out in outputs(model, IDS)]


def write_network(name, scratch):
    network, ids = mh.deep.DIN(3, 2, history=2, item=1, hidden=(4,)), torch.tensor(NETWORK_IDS)
    network(ids)
    torch.save(network, FOLDER / f"{name}.pt")
    return network.eval()(ids).tolist()


def write_estimator(name, scratch):
    _, state, kind = name.split("-", 2)
    if state == "fitted":
        estimator = mh.Classifier(kind, epochs=2, multi={"seen": "|"}).fit(requests(LOG), "click")
    else:
        estimator = mh.Classifier.load(FOLDER / kind)
        # The pickle must not name a folder of the machine that wrote it.
        estimator._loaded_from = Path(kind), *estimator._loaded_from[1:]
    (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(estimator))
    return estimator.predict_proba(requests(LOG))[:, 1].tolist()


def write_recommender(name, scratch):
    train(write(FOLDER / "purchases.csv", purchases(12)), FOLDER / name)
    return lists_of(FOLDER / name, "--top", 3)


def write_stack(name, scratch):
    printed("train", LOG, *CLICK, "--model", "stack", "--time", "at", "--out", FOLDER / name)
    return predictions(FOLDER / name, LOG).tolist()


ESTIMATORS = "fitted-linear", "fitted-fm", "loaded-linear-export", "loaded-din"
WRITERS = {
    **dict.fromkeys(MODELS, write_model),
    **{f"unfinished-{name}": write_unfinished for name in UNFINISHED},
    **dict.fromkeys(("layers", "state-dicts", "pickled-layers"), write_layers),
    "pickled-network": write_network,
    "recommender": write_recommender,
    "stack": write_stack,
    **{f"estimator-{name}": write_estimator for name in ESTIMATORS},
}

if __name__ == "__main__":
    VERSION.mkdir(exist_ok=True)
    os.chdir(VERSION)
    for log, content in ((LOG, [*rows()]), (LONG_LOG, click_rows(500))):
        if not log.exists():
            write(log, content)
    listing = FOLDER / "expected.json"
    expected = json.loads(listing.read_text()) if listing.exists() else {}
    for name, writer in WRITERS.items():
        if name not in expected:
            with tempfile.TemporaryDirectory() as scratch:
                expected[name] = writer(name, Path(scratch))
    listing.write_text(json.dumps(expected))
