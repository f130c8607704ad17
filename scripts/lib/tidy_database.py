#!/usr/bin/env python3
"""tidy_database.py BUILD FILE...: writes BUILD/lint/compile_commands.json, and prints its files.

Each file gets one entry: the first, if the build compiles it more than once. Programs that are
built outside the main build get the flags of a user's program; other files that this build leaves
out are left out.
"""

import json
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

BUILT_OUTSIDE = ("bench/peers/", "bindings/", "tests/packaging/")


def outside_command(build: Path, file: Path) -> str:
    mpi = subprocess.check_output(["pkg-config", "--cflags", "ompi-c"], text=True)
    includes = [Path("include").resolve(), build / "proto", sysconfig.get_path("include")]
    for proto in file.parent.glob("*.proto"):
        subprocess.check_call(["protoc", f"-I{file.parent}", "--c_out", build / "lint", proto])
        includes.append(build / "lint")
    flags = ["-std=gnu11", "-D_GNU_SOURCE", "-Wall", "-Wextra", *shlex.split(mpi)]
    return shlex.join(["cc", *flags, *(f"-isystem{path}" for path in includes), "-c", str(file)])


def main(build: Path, names: list[str]) -> None:
    built = {
        Path(entry["directory"], entry["file"]).resolve(): entry["command"]
        for entry in reversed(json.loads((build / "compile_commands.json").read_text()))
    }
    (build / "lint").mkdir(exist_ok=True)
    entries = []
    # Largest first, so that the cores finish together.
    for name in sorted(names, key=lambda name: -Path(name).stat().st_size):
        file = Path(name).resolve()
        if file not in built and not name.startswith(BUILT_OUTSIDE):
            continue
        command = built.get(file) or outside_command(build, file)
        entries.append({"directory": str(build), "file": str(file), "command": command})
        print(file)
    (build / "lint/compile_commands.json").write_text(json.dumps(entries))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
