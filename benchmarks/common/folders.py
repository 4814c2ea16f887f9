"""Where the scripts find public data, and keep the logs that they generate for later runs."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PUBLIC = Path(os.environ.get("BENCHMARKS_PUBLIC", ROOT.parent / "shared" / "data"))
GENERATED = Path(os.environ.get("BENCHMARKS_GENERATED", ROOT / "build" / "benchmarks"))
