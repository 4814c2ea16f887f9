"""manyhot inspect"""

from manyhot.cli.options import Json, Model
from manyhot.cli.printing import print_json, print_table, role_text


def inspect(model: Model, json: Json = False) -> None:
    """Show what a model holds, and check it for damage."""
    from manyhot.api.saved import describe

    found = describe(model)
    if json:
        print_json(found)
        return
    settings = [
        f"--{name.replace('_', '-')} {value}" for name, value in found["settings"].items() if value
    ]
    print_table(
        [
            ("Model", f"{found['model']}, format version {found['format_version']}"),
            ("Label", found["label"]),
            *([("Row weights", found["weight"])] if found["weight"] else []),
            ("Rows learned", f"{found['rows']:,}"),
            ("Settings", " ".join(settings) or "defaults"),
        ]
    )
    print()
    counts = ("ids", "nonzero_weights", "waiting_ids")
    rows = [
        (c["name"], role_text(c), *(f"{c[count]:,}" for count in counts)) for c in found["columns"]
    ]
    rows.append(("All", "", *(f"{found[count]:,}" for count in counts)))
    print_table(rows, ("Column", "Read as", "IDs", "Non-zero", "Waiting"), numbers_from=2)
    print()
    lanes = [
        (f"{lane['lr']:g}", f"{lane['beta']:g}", f"{lane['share']:.2f}") for lane in found["lanes"]
    ]
    print_table(lanes, ("Rate", "Beta", "Share of the blend"), numbers_from=0)
