"""manyhot inspect"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from manyhot.cli.options import Json, Model, with_flags
from manyhot.cli.printing import print_bad_rows, print_json, print_table
from manyhot.cli.progress_bar import progress_bar
from manyhot.cli.recommend import print_recommender
from manyhot.data.options import InputOptions, ThreadOptions
from manyhot.errors import InputError
from manyhot.recommending import holds_recommender
from manyhot.wording import model_facts, printable, role_text, size_text


@with_flags
def inspect(
    model: Model,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a report as one page.")] = None,
    data: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="Held-out rows, for the report's calibration and importance."),
    ] = None,
    *,
    reading: InputOptions,
    machine: ThreadOptions,
    json: Json = False,
) -> None:
    """Show what a model holds, and check it for damage."""
    from manyhot.data.log import Log
    from manyhot.evaluation.description import describe

    if holds_recommender(model):
        from manyhot.recommending import saved

        if data or html:
            raise InputError("a recommender has no report; measure it with manyhot eval")
        show = print_json if json else print_recommender
        show(saved.describe(saved.load(model)))
        return
    if data and html is None and not json:
        raise InputError("--data adds to the report; pass --html FILE or --json too")
    log = Log(data or [], reading, machine.threads)
    found = describe(model)
    if data:
        from manyhot.evaluation.examination import examine

        with progress_bar() as on_progress:
            found["data"] = examine(model, log, on_progress)
        print_bad_rows(log)
    if html is not None:
        from manyhot.evaluation.report import report_page
        from manyhot.serving.output import replacing

        with replacing(html, model, log) as file:
            file.write(report_page(model.resolve().name, found).encode(errors="replace"))
    if json:
        print_json(found)
    elif html is not None:
        print(f"Wrote {printable(str(html))}")
    else:
        _print_description(found)


def _print_description(found: Mapping[str, Any]) -> None:
    print_table(model_facts(found))
    print()
    counts = ("ids", "nonzero_weights", "waiting_ids")
    named = [(column["name"], role_text(column), column) for column in found["columns"]]
    header = ["Column", "Read as", "IDs", "Non-zero", "Waiting", "Size"]
    rows = [
        [name, role, *(f"{held[count]:,}" for count in counts), size_text(held["bytes"])]
        for name, role, held in (*named, ("All", "", found))
    ]
    effects = [column["effect"] for column in found["columns"]]
    if None not in effects:
        header.append("Effect")
        for row, text in zip(rows, [*(f"{effect:.3g}" for effect in effects), ""], strict=True):
            row.append(text)
    print_table(rows, header, numbers_from=2)
