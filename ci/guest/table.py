"""Prints what the guests of ci/kernels found, as Markdown, and each check that did not pass.

Its arguments are the folder of results and the guests' names.
"""

import json
import sys
from pathlib import Path

USERS = ("root", "nobody")


def column(job: Path, backend: str, user: str) -> dict[str, str]:
    reports = json.loads((job / f"probe.{user}.json").read_text())["backends"]
    (probe,) = (report for report in reports if report["name"] == backend)
    if not probe["available"]:
        return {"Runs commands": "refuses"}
    found = json.loads((job / f"selftest.{user}.{backend}.json").read_text())
    checks = found["checks"]
    if not checks:
        print(f"{job.name}, {backend}, {user}: {found['backends'][0]['reason']}", file=sys.stderr)
    failed = [check for check in checks if not check["passed"]]
    for check in failed:
        print(f"{job.name}, {backend}, {user}, {check['name']}: {check['detail']}", file=sys.stderr)
    cells = {
        "Runs commands": "yes",
        "Self-test": f"{len(checks) - len(failed)} of {len(checks)}" if checks else "refuses",
    }
    for name, is_claimed in probe["protections"].items():
        is_broken = any(check["protection"] == name for check in failed)
        cells[f"`{name}`"] = "**failed**" if is_broken else "yes" if is_claimed else "no"
    delegated = {path.read_text().strip() for path in job.glob(f"cgroup.{user}.{backend}.*")}
    if delegated != {"sampled"}:
        cells["`hard_limits`"] = "with a cgroup" if delegated == {"hard"} else "**failed**"
    return cells


def main(results: str, *guests: str) -> None:
    columns = {}
    for job in (Path(results, guest) for guest in guests):
        if not (job / "status").exists():
            continue  # its step has failed
        kernel = (job / "release").read_text().strip()
        print(f"{job.name}: Linux {kernel}", file=sys.stderr)
        for backend in (job / "backends").read_text().split():
            by_user = {user: column(job, backend, user) for user in USERS}
            title = f"`{backend}`, {job.name.replace('no-landlock', 'no Landlock')}"
            if by_user["root"] == by_user["nobody"]:
                columns[title] = by_user["root"]
            else:
                columns |= {f"{title}, as {user}": cells for user, cells in by_user.items()}
    print("| |", " | ".join(columns), "|")
    print("|---" * (len(columns) + 1) + "|")
    for row in dict.fromkeys(row for cells in columns.values() for row in cells):
        print(f"| {row} |", " | ".join(cells.get(row, "-") for cells in columns.values()), "|")


if __name__ == "__main__":
    main(*sys.argv[1:])
