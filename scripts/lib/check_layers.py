#!/usr/bin/env python3
"""Checks that the product's folders use each other one way: check_layers.py BUILD_DIRECTORY.

It reads the includes of every source file, and the linker symbols of every object file. It also
looks for circles of calls between files, and for type names that are defined twice.
"""

import collections
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# From the bottom up. A folder may use those before it, except where APART says otherwise.
# docs/architecture.md shows the same order.
LAYERS = """
    runtime/base runtime/conn runtime/actor runtime/net
    rdma/gpu rdma/engine rdma/peer rdma/link rdma/memory rdma/transfer
    rdma/backends/shm rdma/backends/tcp rdma/backends/cuda rdma/backends/verbs rdma
    rdma/tensors rdma/channel rdma/snapshot rdma/collective
    actors/shape actors/agent actors/cast actors/mesh actors/inspect actors/job
    actors/buffer actors/group actors/weights
    launcher/support launcher/inspect launcher/agent launcher/launch launcher/commands launcher
""".split()  # noqa: SIM905 (a list would take a line for each)

# A folder that starts with the first may use none that starts with any of the rest.
APART = [
    ("rdma", "runtime/actor", "runtime/net"),
    ("rdma/backends/", "rdma/backends/"),
    ("rdma/channel", "rdma/tensors"),
]

# The most files that may call each other in a circle. The actor runtime is one such knot by nature.
CIRCLE_FILES = 6
CIRCLES_ALLOWED = "runtime/actor"

Graph = dict[str, dict[str, str]]  # from a file to the files that it uses, with one reason for each


def folder_of(file: str) -> str:
    folder = str(Path(file).parent)
    return "runtime/base" if folder == "runtime/base/settings" else folder


def product_files() -> list[str]:
    tops = {layer.split("/")[0] for layer in LAYERS}
    paths = (path for top in tops for path in (ROOT / top).rglob("*"))
    return sorted(str(p.relative_to(ROOT)) for p in paths if p.suffix in (".c", ".h", ".cu"))


def includes(files: list[str]) -> Graph:
    graph: Graph = collections.defaultdict(dict)
    for file in files:
        for name in re.findall(r'^#\s*include "(.+)"', (ROOT / file).read_text(), re.M):
            for used in {name, f"runtime/{name}"} & set(files):
                graph[file][used] = f'#include "{name}"'
    return graph


def symbols(build: Path, files: list[str]) -> Graph:
    objects = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file = (build / entry["file"]).resolve()
        if file.is_relative_to(ROOT) and not entry["output"].startswith(("tests/", "bench/")):
            objects[entry["output"]] = str(file.relative_to(ROOT))
    objects = {output: file for output, file in objects.items() if file in files}
    listing = subprocess.check_output(["nm", "-gPA", *objects], cwd=build, text=True)
    rows = [
        (objects[o[:-1]], name, kind) for o, name, kind, *_ in map(str.split, listing.splitlines())
    ]
    definers = {name: file for file, name, kind in rows if kind not in "Uw"}
    graph: Graph = collections.defaultdict(dict)
    for file, name, kind in rows:
        if kind == "U" and name in definers:
            reasons = graph[file]
            reasons[definers[name]] = f"{reasons.get(definers[name], '')} {name}".strip()
    return graph


def may_use(user: str, used: str) -> bool:
    apart = any(user.startswith(rule[0]) and used.startswith(rule[1:]) for rule in APART)
    return user == used or (LAYERS.index(used) < LAYERS.index(user) and not apart)


def upward(graph: Graph) -> Iterator[str]:
    for file, uses in sorted(graph.items()):
        for used, reason in uses.items():
            if not may_use(folder_of(file), folder_of(used)):
                yield f"{file} uses {used}, which is not below it: {reason}"


def circles(graph: Graph) -> Iterator[str]:
    def reached_from(start: str) -> set[str]:
        found: set[str] = set()
        left = [start]
        while left:
            fresh = set(graph.get(left.pop(), ())) - found
            found |= fresh
            left += fresh
        return found

    reach = {file: reached_from(file) for file in graph}
    groups = {tuple(sorted(f for f in reach[file] if file in reach.get(f, ()))) for file in reach}
    for group in sorted(groups):
        folders = set(map(folder_of, group))
        if len(folders) > 1 or (len(group) > CIRCLE_FILES and folders != {CIRCLES_ALLOWED}):
            yield f"{len(group)} files call each other in a circle: {' '.join(group)}"


def doubled_types(files: list[str]) -> Iterator[str]:
    definers = collections.defaultdict(set)
    for file in files:
        text = (ROOT / file).read_text()
        names = re.findall(r"^(?:typedef )?(?:struct|union|enum) (\w+) \{", text, re.M)
        names += re.findall(
            r"^typedef (?:struct|union|enum) (?:\w+ )?\{.*?^\} (\w+);", text, re.M | re.S
        )
        names += re.findall(r"^typedef [^{;(]*?(\w+)\(", text, re.M)
        for name in set(names) - {"ARRAY", "__attribute__"}:
            definers[name].add(file)
    for name, where in sorted(definers.items()):
        if len(where) > 1:
            yield f"the type {name} is defined in {' and '.join(sorted(where))}"


def main() -> int:
    files = product_files()
    faults = [f"{f} is in no layer; see {__file__}" for f in files if folder_of(f) not in LAYERS]
    if not faults:
        calls = symbols(Path(sys.argv[1]).resolve(), files)
        faults = [*upward(includes(files)), *upward(calls), *circles(calls), *doubled_types(files)]
    for fault in faults:
        print(fault)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
