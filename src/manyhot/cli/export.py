"""manyhot export"""

from pathlib import Path
from typing import Annotated

from typer import Option

from manyhot.cli.options import Json, Model
from manyhot.cli.printing import print_json
from manyhot.errors import InputError
from manyhot.recommending import holds_recommender
from manyhot.wording import printable, size_text


def export(
    model: Model,
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write the copy in.")],
    float16: Annotated[
        bool, Option("--float16", help="Store the tables' weights in half precision.")
    ] = False,
    int8: Annotated[
        bool,
        Option("--int8", help="Store embeddings in a byte a number, and the rest as --float16."),
    ] = False,
    histories: Annotated[
        bool, Option(help="Whether a recommender's copy holds its users and their histories.")
    ] = True,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a model that --out holds.")
    ] = False,
    json: Json = False,
) -> None:
    """Write a small copy of a model for serving. It cannot go on learning."""
    from manyhot.checkpoint.store import check_destination

    if out.exists() and model.exists() and out.samefile(model):
        raise InputError(f"--out {out} is the model itself, and an export cannot go on learning")
    check_destination(out, replace=overwrite)
    if holds_recommender(model):
        from manyhot.recommending import saved

        if int8:
            raise InputError("a recommender's tables are in half precision already; drop --int8")
        summary = saved.export(model, out, histories=histories, overwrite=overwrite)
        held = f"{summary['items']:,} items and the histories of {summary['users']:,} users"
    else:
        from manyhot.serving.export import export

        dtype = "int8" if int8 else "float16" if float16 else "float32"
        summary = export(model, out, dtype=dtype, overwrite=overwrite)
        held = f"{summary['ids']:,} IDs in {summary['dtype']}"
    if json:
        print_json(summary)
    else:
        print(f"Saved {held}, {size_text(summary['bytes'])}, to {printable(str(out))}")
