"""Runs SOL's checks on this machine's GPU. Each part ends with a table, within nine minutes."""

import argparse
import importlib.metadata
import json
import platform
import shutil
import subprocess
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from .jobs import FAILED, NOT_RUN, PASSED, Outcome, run_all
from .parts import CORES, PARTS
from .target import Target

PART_SECONDS = 510
WIDEST_CELL = 110


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
    text = "" if value is None else str(value)[:WIDEST_CELL]
    return "".join(letter if letter.isprintable() else " " for letter in text)


def table(rows: list[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, *([cell(row.get(name)) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def summary(outcomes: list[Outcome]) -> str:
    """The jobs' figures, a table for each kind, and then the verdict of each job that has failed or has no figures."""
    kinds: dict[str, list[dict[str, Any]]] = {}
    for row in (row for outcome in outcomes for row in outcome.rows()):
        kinds.setdefault(next(iter(row)), []).append(row)
    verdicts = [
        {"job": each.name, "verdict": each.verdict, "seconds": round(each.seconds), "last words": each.last_words()}
        for each in outcomes
        if each.verdict != PASSED or not each.rows()
    ]
    return "\n\n".join(table(rows) for rows in [*kinds.values(), verdicts] if rows)


def machine(target: Target) -> str:
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("sol-compiler", "torch"))
    card = f"a rehearsal on {target.kind}"
    if target.kind == "cuda":
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        card = subprocess.run(query, capture_output=True, text=True).stdout.strip() if shutil.which(query[0]) else ""
    return f"{versions}; {card or 'nvidia-smi names no GPU'}; {CORES} cores; Linux {platform.release()}"


def run_part(part: str, target: Target, options: argparse.Namespace) -> bool:
    """Jobs that have ended are kept beside this build of SOL, so that a second run goes on with the others."""
    title, batches_for = PARTS[part]
    start, kept = time.monotonic(), Path(target.state, f"part{part}-{target.kind}{'-small' * target.small}.json")
    print(f"\n== Part {part}: {title}")
    known = {name: Outcome(**fields) for name, fields in json.loads(kept.read_text()).items()} if kept.exists() else {}
    batches = [
        replace(each, jobs=[job for job in each.jobs if options.only in job.name]) for each in batches_for(target)
    ]
    names = [job.name for batch in batches for job in batch.jobs]
    ended = set() if options.again else {name for name, each in known.items() if each.verdict in (PASSED, FAILED)}
    batches = [replace(batch, jobs=[job for job in batch.jobs if job.name not in ended]) for batch in batches]
    for outcome in run_all(batches, start + options.seconds):
        known[outcome.name] = outcome
        kept.write_text(json.dumps({name: asdict(each) for name, each in known.items()}))
        if outcome.verdict != NOT_RUN:
            print(f"{outcome.name}: {outcome.verdict} in {outcome.seconds:.0f} s")

    outcomes = [known[name] for name in names]
    passed = sum(outcome.verdict == PASSED for outcome in outcomes)
    closing = (
        f"Part {part}: {passed} of {len(outcomes)} jobs have passed. This run took {time.monotonic() - start:.0f} s."
    )
    if any(outcome.verdict not in (PASSED, FAILED) for outcome in outcomes):
        closing += f" `run.sh {part}` goes on with those that did not end."
    text = f"{machine(target)}\n\n{summary(outcomes)}\n\n{closing}\n"
    logs = "".join(f"\n\n==== {each.name}: {each.verdict}\n{each.output}" for each in outcomes)
    (options.out / f"part{part}.txt").write_text(text + logs)
    print(f"\n{text}", end="")
    return passed == len(outcomes) > 0


def main() -> int:
    listing = "\n".join(f"  {part}  {title}" for part, (title, _) in PARTS.items())
    parser = argparse.ArgumentParser(
        prog="run.sh", description=__doc__, epilog=f"parts:\n{listing}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="all by default")
    parser.add_argument("--out", type=Path, default=Path("trial-report"), metavar="FOLDER", help="gets partN.txt")
    parser.add_argument("--only", default="", metavar="TEXT", help="the jobs whose names have this text")
    parser.add_argument("--again", action="store_true", help="also the jobs that have ended before, with this build")
    parser.add_argument("--seconds", type=float, default=PART_SECONDS, help="after which a part is stopped")
    parser.add_argument("--device", choices=["cuda", "cpu", "emulated"], default="cuda", help="the last two rehearse")
    parser.add_argument("--small", action="store_true", help="toy sizes, for a rehearsal")
    parser.add_argument("--state", type=Path, required=True, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; there are\n{listing}")
    options.out.mkdir(parents=True, exist_ok=True)
    target = Target(options.device, options.small, str(options.state))
    results = [run_part(part, target, options) for part in options.parts or PARTS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
