"""What all commands share: plain help, and the refusal of an option that is given twice."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand

# What most runs of a command with many options need, in the order in which its help shows them.
_USUAL_FLAGS = {
    "train": (
        "--label",
        "--out",
        "--model",
        "--loss",
        "--ignore",
        "--cross",
        "--recommend",
        "--for",
        "--from",
        "--overwrite",
    )
}


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse a repeated option, of which the parser would keep only the last value."""
        _, _, in_order = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter[Any](in_order).items():
            if count == 1 or option.multiple:
                continue
            if not option.is_flag:
                ctx.fail(f"{option.opts[0]} takes one value, but is given {count} times")
            if {*option.opts} & {*args} and {*option.secondary_opts} & {*args}:
                ctx.fail(f"{option.opts[0]} and {option.secondary_opts[0]} contradict each other")
        return super().parse_args(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Write plain help. Typer's own would show the types that the options have in Python."""
        parameters = self.get_params(ctx)
        required = [_spelled(parameter) for parameter in parameters if parameter.required]
        formatter.write_usage(ctx.command_path, " ".join([*required, "[OPTIONS]"]))
        self.format_help_text(ctx, formatter)
        usual = _USUAL_FLAGS.get(ctx.info_name, ())
        for title, members in _panels(parameters, usual).items():
            if members:
                with formatter.section(title):
                    formatter.write_dl([(_spelled(x), _explained(x)) for x in members])


def _panels(parameters: list[Any], usual: tuple[str, ...]) -> dict[str, list[Any]]:
    """The parameters under each heading of the help, in order."""
    options = {x.opts[0]: x for x in parameters if x.param_type_name != "argument"}
    panels = {
        "Arguments": [x for x in parameters if x.param_type_name == "argument"],
        "Usual options": [options.pop(flag) for flag in usual],
    }
    others = []
    for option in options.values():
        if panel := getattr(option, "rich_help_panel", None):
            panels.setdefault(panel, []).append(option)
        else:
            others.append(option)
    panels["Other options" if usual else "Options"] = others
    return panels


def _spelled(parameter: Any) -> str:
    metavar = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "argument":
        return str(metavar)
    flags = ", ".join([*parameter.opts, *parameter.secondary_opts])
    return flags if parameter.is_flag else f"{flags} {metavar}"


def _explained(parameter: Any) -> str:
    default = parameter.show_default if isinstance(parameter.show_default, str) else None
    if default is None and type(parameter.default) in (int, float, str):
        default = parameter.default
    return f"{parameter.help or ''}" + ("" if default is None else f" Default: {default}.")
