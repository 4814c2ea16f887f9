"""Save small models of the present format version, for later releases to open.

    PYTHONPATH=tests python tests/saved/write.py

Run it once for a new format version. The folders of earlier versions never change.
"""

import json
import tempfile
from pathlib import Path

from logs import click_rows, predictions, printed, write
from saved.models import IDS, MODELS, layers, outputs

import manyhot as mh
from manyhot.checkpoint.manifest import FORMAT_VERSION


def rows():
    for n, row in enumerate(click_rows(24)):
        yield row | {
            "user": row["user"] % 4,
            "at": f"{2022 + n % 3}-03-04 {n % 2:02}:30",
            "item": f"a-rather-long-name-{n % 3}",
            "seen": "|".join(f"a-rather-long-name-{k}" for k in range(n % 4)),
            "words": f"a:{n % 2 * 9} b c:d",
        }


if __name__ == "__main__":
    (folder := Path(__file__).parent / f"version-{FORMAT_VERSION}").mkdir()
    log, expected = write(folder / "log.csv", [*rows()]), {}
    columns = "--multi", "seen:|", "--role", "words:weighted", "--cross", "site:user"
    for name, options in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            out = scratch if name.endswith("export") else folder / name
            printed("train", log, "--label", "click", *columns, *options, "--out", out)
            if out == scratch:
                printed("export", scratch, "--out", folder / name, "--float16")
        expected[name] = predictions(folder / name, log).tolist()

    model, optimizer = layers()
    sum(out.square().sum() for out in outputs(model, IDS[::2])).backward()
    optimizer.step()
    mh.save(folder / "layers", model, optimizer)
    expected["layers"] = [out.tolist() for out in outputs(model, IDS)]
    (folder / "expected.json").write_text(json.dumps(expected))
