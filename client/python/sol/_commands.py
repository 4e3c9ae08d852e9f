"""The wheel's console scripts, which hand over to the programs inside the package."""

import os
import sys
from pathlib import Path


def _become(name: str) -> None:
    os.execv(Path(__file__).parent / "bin" / name, [name, *sys.argv[1:]])


def sold() -> None:
    _become("sold")


def solctl() -> None:
    _become("solctl")
