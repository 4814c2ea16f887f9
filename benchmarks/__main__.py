"""Run the scripts of a subject, or one of them, and print their tables in Markdown.

Each script has a process of its own. Options after its name are its own, and `--help` there tells
its method.
"""

import argparse
import ast
import compileall
import os
import platform
import subprocess
import sys
from pathlib import Path

from benchmarks.common.folders import GENERATED, PUBLIC, ROOT

HERE = Path(__file__).parent
SUBJECTS = sorted({path.parent.name for path in HERE.glob("*/__init__.py")} - {"common"})


def scripts_of(subject: str) -> list[str]:
    """A module whose name starts with an underscore only serves the others."""
    return sorted(path.stem for path in (HERE / subject).glob("[!_]*.py"))


def summary_of(module: Path) -> str:
    """It is read and not imported, since its peer may be missing."""
    return ast.get_docstring(ast.parse(module.read_text())).splitlines()[0]


def listing() -> str:
    lines = ["subjects and their scripts:"]
    for subject in SUBJECTS:
        lines.append(f"  {subject}: {summary_of(HERE / subject / '__init__.py')}")
        lines.append(f"    {', '.join(scripts_of(subject))}")
    return "\n".join(lines)


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    model = models[0] if models else platform.machine()
    return f"{model}, {len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=listing(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--public", type=Path, default=PUBLIC, help="the folder of public data")
    parser.add_argument(
        "--generated", type=Path, default=GENERATED, help="where generated logs are kept"
    )
    parser.add_argument("subject", choices=SUBJECTS, metavar="SUBJECT")
    parser.add_argument("script", nargs="?", metavar="SCRIPT")
    parser.add_argument("options", nargs=argparse.REMAINDER, metavar="OPTION")
    given = parser.parse_args(sys.argv[1:] or ["--help"])
    if given.script and given.script not in scripts_of(given.subject):
        parser.error(f"{given.subject} has the scripts {', '.join(scripts_of(given.subject))}")
    return given


def main() -> None:
    given = parse_arguments()
    given.generated.mkdir(parents=True, exist_ok=True)
    # The scripts time this checkout, whatever is installed.
    import_paths = [str(ROOT), str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "BENCHMARKS_PUBLIC": str(given.public.resolve()),
        "BENCHMARKS_GENERATED": str(given.generated.resolve()),
        "PYTHONPATH": os.pathsep.join(import_paths),
    }
    # As an installation does. Where Python may write no bytecode, each start would pay for this.
    compileall.compile_dir(ROOT / "src", quiet=1)
    print(describe_machine())
    failed = []
    for script in [given.script] if given.script else scripts_of(given.subject):
        print(f"\n## {script}: {summary_of(HERE / given.subject / f'{script}.py')}", flush=True)
        command = [sys.executable, "-m", f"benchmarks.{given.subject}.{script}", *given.options]
        if subprocess.run(command, env=environment).returncode:
            failed.append(script)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
