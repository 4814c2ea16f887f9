"""The report: one page that needs no other file and runs no script."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from importlib.resources import files
from pathlib import PurePath
from typing import Any

from manyhot.evaluation import by_label
from manyhot.evaluation.charts import line_chart
from manyhot.evaluation.classes import CLASS_TITLES, MEAN_TITLES
from manyhot.models.losses import LOSSES
from manyhot.wording import metric_text, model_facts, printable, role_text, size_text

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_LONGEST_TEXT = 120


@dataclass(frozen=True)
class _Number:
    """A cell with a bar behind it, as long as its share of the largest in its column."""

    text: str
    size: float = 0


def report_page(name: str, found: Mapping[str, Any]) -> str:
    """`found` is what `manyhot inspect --json` prints."""
    data = found.get("data")
    # A page is passed on, and should not tell where its author keeps files.
    inputs = [PurePath(path).name for path in found["inputs"]]
    body = [f"<h1>{_text(name)}</h1>", _facts(model_facts({**found, "inputs": inputs}))]
    if data:
        titles = {**LOSSES[found["loss"]].metric_titles, **MEAN_TITLES}
        body += [f"<h2>On {data['rows']:,} rows of {_text(data['name'])}</h2>"]
        for label, figures in by_label(data).items():
            metrics = [
                (titles[name], metric_text(figures[name])) for name in titles if name in figures
            ]
            body += [f"<h3>{_text(label)}</h3>"] if label else []
            body.append(_facts(metrics, "metrics"))
        body += _alerts(found)
    body.append(_side_by_side(_charts(found)))
    if data and "classes" in data:
        body.append(_classes(data["classes"]))
    body.append(_columns(found))
    if data and data["strongest"]:
        body.append(_side_by_side(_strongest(data["strongest"], found["loss"])))
    style = files("manyhot.evaluation").joinpath("report.css").read_text()
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<title>{_text(name)}: manyhot report</title><link rel="icon" href="data:,">'
        f"<style>{style}</style></head>\n<body>{''.join(body)}</body></html>\n"
    )


def _alerts(found: Mapping[str, Any]) -> Iterator[str]:
    for column in found["data"]["columns"]:
        if column["suspicious"]:
            yield (
                f'<p class="alert" role="alert"><strong>{_text(column["name"])}</strong> predicts '
                f"the label suspiciously well alone ({_alone_title(found)} {column['alone']:.3f}). "
                "If it is known only after the outcome, train again with <code>--ignore</code>.</p>"
            )


def _charts(found: Mapping[str, Any]) -> Iterator[str]:
    data = found.get("data") or {}
    lines = {
        title: line
        for key, title in (("train", "Training"), ("valid", "Validation"))
        if (line := [(at["rows"], at[key]) for at in found["curve"] if at.get(key) is not None])
    }
    if lines:
        loss = LOSSES[found["loss"]].title
        note = "Each row is scored before it is learned."
        yield _section("Learning curve", note, line_chart(lines, "Rows learned", loss))
    for label, figures in by_label(data).items():
        of_label = f" of {_text(label)}" if label else ""
        if "classes" in figures:
            of_label = " of the likeliest class"
        if points := figures.get("calibration_curve"):
            chart = line_chart({"": points}, "Predicted rate", "Observed rate", diagonal=True)
            note = "True probabilities lie on the dashed line."
            yield _section(f"Calibration{of_label}", note, chart)
        if points := figures.get("roc_curve"):
            axes = "False positive rate", "True positive rate"
            chart = line_chart({"": points}, *axes, diagonal=True)
            yield _section(f"ROC{of_label}", "Guessing lies on the dashed line.", chart)


def _classes(classes: Mapping[str, Mapping[str, Any]]) -> str:
    rows: list[list[str | _Number]] = [
        [
            name,
            _Number(f"{own['rows']:,}", own["rows"]),
            *(_Number(metric_text(own[metric])) for metric in CLASS_TITLES),
        ]
        for name, own in classes.items()
    ]
    header = "Class", "Rows", *CLASS_TITLES.values()
    return _section("Classes", "Each class against all the others.", _table(header, rows))


def _columns(found: Mapping[str, Any]) -> str:
    header = ["Column", "Read as", "IDs", "Memory"]
    rows: list[list[Any]] = [
        [
            c["name"],
            role_text(c),
            _Number(f"{c['ids']:,}"),
            _Number(size_text(c["bytes"]), c["bytes"]),
        ]
        for c in found["columns"]
    ]
    note = "Memory is what the column's IDs take in the saved model."
    if data := found.get("data"):
        header += ["Unseen IDs", f"{_alone_title(found)} alone", "Importance"]
        for row, c in zip(rows, data["columns"], strict=True):
            row.append(_Number("" if c["unseen"] is None else f"{c['unseen']:.1%}"))
            row.append(_Number("" if c["alone"] is None else f"{c['alone']:.3f}"))
            row.append(_Number(f"{c['importance']:.4f}", c["importance"]))
        rows.sort(key=lambda row: -row[-1].size)
        note += (
            " Importance is the rise in loss when the column is shuffled among "
            f"{data['sampled_rows']:,} rows."
        )
    return _section("Columns", note, _table(header, rows))


def _strongest(entries: Sequence[Mapping[str, Any]], loss: str) -> Iterator[str]:
    unit = {"logistic": "in log odds ", "poisson": "in the log of the mean "}.get(loss, "")
    note = f"Weights {unit}of values that these rows hold."
    for title, sign in (("Values that raise the prediction", 1), ("Values that lower it", -1)):
        rows = [
            (x["column"], x["value"], _Number(f"{x['weight']:+#.3g}", x["weight"]))
            for x in entries[::sign]
            if sign * x["weight"] > 0
        ]
        if rows:
            yield _section(title, note, _table(("Column", "Value", "Weight"), rows))


def _alone_title(found: Mapping[str, Any]) -> str:
    return "AUC" if LOSSES[found["loss"]].has_classes else "R²"


def _table(header: Sequence[str], rows: Sequence[Sequence[str | _Number]]) -> str:
    columns = []
    for title, cells in zip(header, zip(*rows, strict=True), strict=True):
        largest = max((abs(cell.size) for cell in cells if isinstance(cell, _Number)), default=0)
        kind = ' class="number"' if isinstance(cells[0], _Number) else ""
        columns.append([f"<th{kind}>{title}</th>", *(_cell(cell, largest) for cell in cells)])
    lines = "\n".join(f"<tr>{''.join(line)}</tr>" for line in zip(*columns, strict=True))
    return f'<div class="scroll"><table>{lines}</table></div>'


def _cell(cell: str | _Number, largest: float) -> str:
    if isinstance(cell, str):
        return f"<td>{_text(cell)}</td>"
    kind, share = "number" + " negative" * (cell.size < 0), abs(cell.size) / (largest or 1)
    return f'<td class="{kind}" style="--share:{share:.0%}">{cell.text}</td>'


def _facts(pairs: Iterable[tuple[str, str]], kind: str = "facts") -> str:
    items = "".join(f"<div><dt>{name}</dt><dd>{_text(value)}</dd></div>" for name, value in pairs)
    return f'<dl class="{kind}">{items}</dl>'


def _section(title: str, note: str, content: str) -> str:
    return f"<section><h2>{title}</h2><p>{note}</p>{content}</section>\n"


def _side_by_side(sections: Iterable[str]) -> str:
    return f'<div class="side-by-side">{"".join(sections)}</div>'


def _text(text: str) -> str:
    """All of users' text passes here."""
    return escape(printable(text[:_LONGEST_TEXT]) + "..." * (len(text) > _LONGEST_TEXT))
