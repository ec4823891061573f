"""Code shared by the scripts in benchmarks/, tuning/ and zoo/: experiments, timing and tables."""

from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
Record = dict[str, Any]
