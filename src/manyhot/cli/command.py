"""What all commands share: plain help, and the refusal of an option that is given twice."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand

_USUAL_PANEL = "Options"


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Left to itself, the parser would keep an option's last value and drop the others."""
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
        """Typer's own would show the types that the options have in Python."""
        usage = []
        panels: dict[str, list[tuple[str, str]]] = {"Arguments": [], _USUAL_PANEL: []}
        for parameter in self.get_params(ctx):
            is_argument = parameter.param_type_name == "argument"
            spelled, panel = _spelled(parameter), getattr(parameter, "rich_help_panel", None)
            panel = "Arguments" if is_argument else panel or _USUAL_PANEL
            panels.setdefault(panel, []).append((spelled, _explained(parameter)))
            if parameter.required:
                usage.append(spelled)
        formatter.write_usage(ctx.command_path, " ".join([*usage, "[OPTIONS]"]))
        self.format_help_text(ctx, formatter)
        for title, rows in panels.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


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
