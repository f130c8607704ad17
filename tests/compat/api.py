#!/usr/bin/env python3
"""api.py BUILD [--record]: compares a build's documented API with api.txt, or rewrites that.

api.txt has a line for each fact that a program's source may rely on: "KIND NAME: VALUE". Every one
must still be true. What is new is never a break.
"""

import ast
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
RECORD = Path(__file__).with_name("api.txt")

PUBLIC = re.compile(r"(?i)covey_\w*[^\W_]")  # a name that ends in _ is private
MACRO = r"#define (COVEY_(?!_)\w*[^\W_])(\(.*?\))?\s"  # neither protoc-c's nor private
MACRO_SAMPLES = ["COVEY_GPU(3)", "COVEY_SECONDS(3)", "COVEY_MILLISECONDS(3)"]
VALUE_MAY_CHANGE = ["COVEY_BACKEND_MINOR", "COVEY_BIND_BYTES"]

Facts = dict[str, str]
Node = dict[str, Any]


def output_of(*command: str | Path, source: str | None = None) -> str:
    return subprocess.run(
        command, input=source, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def compiled(build: Path, *flags: str, code: str = "") -> str:
    """Clang's output for all public headers, followed by `code`."""
    headers = [*sorted(ROOT.glob("include/covey/*.h")), *sorted(build.glob("proto/covey/*.pb-c.h"))]
    source = "".join(f'#include "{path}"\n' for path in headers) + code
    includes = [f"-I{ROOT}/include", f"-I{build}/proto"]
    return output_of("clang", "-std=gnu11", *includes, *flags, "-xc", "-", source=source)


def constant_facts(build: Path, names: list[str]) -> Facts:
    prints = "".join(f'printf("%lld\\n", (long long)({name}));\n' for name in names)
    code = f"#include <stdio.h>\nint main(void) {{ {prints} }}"
    with tempfile.TemporaryDirectory() as folder:
        compiled(build, "-o", f"{folder}/values", code=code)
        values = output_of(f"{folder}/values").split()
    facts = {f"constant {name}": value for name, value in zip(names, values, strict=True)}
    return facts | {f"constant {name}": "" for name in VALUE_MAY_CHANGE if name in names}


def type_of(node: Node) -> str:
    """Without attributes, and without what versions of Clang spell differently."""
    text = re.sub(
        r" ?__attribute__\(\(.*?\)\)+|\((unnamed|anonymous).*?\)", "", node["type"]["qualType"]
    )
    return re.sub(r" \[", "[", re.sub(r"\b_Bool\b", "bool", text))


def members(node: Node, kind: str) -> list[Node]:
    return [each for each in node.get("inner", []) if each.get("kind") == kind]


def macro_facts(build: Path) -> tuple[list[str], Facts]:
    """The macros that expand to a number, and facts about the others."""
    macros = re.findall(MACRO, compiled(build, "-E", "-dM"))
    uses = "".join(f"@{name}\n" for name, _ in macros)
    bodies = compiled(build, "-E", "-P", code=uses).split("@")[-len(macros) :]
    numbers, facts = [], {}
    for (name, parameters), body in zip(macros, bodies, strict=True):
        if parameters:
            facts[f"macro {name}"] = f"{parameters.count(',') + 1} parameters"
        elif re.search(r"__attribute__|\[\[|static|[,\"]", body) or not re.search(
            r"\d|COVEY_", body
        ):
            facts[f"macro {name}"] = ""
        else:
            numbers.append(name)
    return numbers, facts


def header_facts(build: Path) -> Facts:
    exported = output_of("nm", "-D", "--defined-only", build / "libcovey.so")
    symbols = set(re.findall(r" (\w+)@@", exported))
    tree = json.loads(compiled(build, "-fsyntax-only", "-Xclang", "-ast-dump=json"))
    facts, constants = {}, list(MACRO_SAMPLES)
    for node in tree["inner"]:
        name = node.get("name", "")
        names = (each["name"] for each in members(node, "EnumConstantDecl"))
        constants += filter(PUBLIC.fullmatch, names)
        if not PUBLIC.fullmatch(name):
            continue
        if node["kind"] == "TypedefDecl":
            facts[f"type {name}"] = type_of(node)
        elif name in symbols or node.get("storageClass") == "static":
            facts[f"symbol {name}"] = type_of(node)
        # A field's position counts, since an initialiser need not name it.
        for position, field in enumerate(members(node, "FieldDecl")):
            facts[f"field {name}.{field.get('name', position)}"] = f"{position} {type_of(field)}"

    numbers, others = macro_facts(build)
    return facts | others | constant_facts(build, constants + numbers)


def kernel_facts() -> Facts:
    """The calls of device.cuh, with the types of their results and parameters."""
    calls = (ROOT / "include/covey/device.cuh").read_text().partition("---- Resumable forms")[2]
    calls = re.sub(r"@cond.*?@endcond", "", calls, flags=re.DOTALL)
    pattern = r"COVEY_DEVICE_FN (?:COVEY_MUST_USE )?(\w+)\s+(\w+)(\([^)]*\))"
    return {
        f"kernel {name}": " ".join([result, *re.sub(r"\s*\w+(?=[,)])", "", parameters).split()])
        for result, name, parameters in re.findall(pattern, calls)
    }


def class_facts(owner: ast.ClassDef) -> Iterator[tuple[str, str]]:
    yield f"python {owner.name}", ""
    for member in owner.body:
        if isinstance(member, ast.FunctionDef) and not re.match(r"_[^_]|__del__", member.name):
            name = f"python {owner.name}.{member.name}"
            if member.name != "__init__" or owner.name in ("Error", "Hub", "Transport"):
                yield name, ""
                given = enumerate(member.args.args[1:])
                yield from ((f"{name}.{each.arg}", str(position)) for position, each in given)
                yield from ((f"{name}.{each.arg}", "") for each in member.args.kwonlyargs)
        elif isinstance(member, ast.Assign | ast.AnnAssign):
            target = member.targets[0] if isinstance(member, ast.Assign) else member.target
            if not ast.unparse(target).startswith("_"):
                yield f"python {owner.name}.{ast.unparse(target)}", ""


def python_facts() -> Facts:
    """The exported classes, their members, and the names and positions of their parameters."""
    package = ROOT / "bindings/python/covey"
    exported = re.findall(r'"(\w+)"', (package / "__init__.py").read_text().partition("__all__")[2])
    facts: Facts = {}
    for path in package.glob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and node.name in exported:
                facts.update(class_facts(node))
    return facts


def command_facts(build: Path) -> Facts:
    covey = build / "launcher/covey"
    facts = {}
    for command in re.findall(r"^  (\w+) ", output_of(covey, "--help"), re.MULTILINE):
        facts[f"command {command}"] = ""
        for usage in re.findall(r"^  +(-.*?)(?:  |$)", output_of(covey, command, "--help"), re.M):
            value = "optional" if "[=" in usage.split()[0] else "required"
            for flag in re.findall(r"(?<!\S)--?[\w-]+", usage):
                # The flags after it end the command before it does anything.
                tried = subprocess.run(
                    [covey, command, flag, "--no-flag", "--no-flag"], capture_output=True, text=True
                )
                if not re.search(rf"unknown option.*{flag}\b", tried.stderr):
                    has_value = re.search(r"[ =][A-Z]", usage)
                    facts[f"flag {command} {flag}"] = f"{value} value" if has_value else ""
    table = output_of(covey, "settings", "--markdown")
    for name, values in re.findall(r"^\| `(COVEY_\w+)` \|.*?\| (.*?) \|", table, re.MULTILINE):
        facts[f"setting {name}"] = ""
        if r"\|" in values:
            facts |= {f"setting {name}={word}": "" for word in values.split(r"\|")}
    return facts


def breaks(old: Facts, new: Facts) -> Iterator[tuple[str, str]]:
    """Each broken fact, and how. One that was recorded with no value may gain one."""
    for key, value in old.items():
        if key not in new:
            yield key, "is gone"
        elif value and new[key] != value:
            yield key, f"was '{value}', and is '{new[key]}'"


def is_announced(key: str) -> bool:
    """Whether the changelog's newest section quotes the name, or what it is a member of."""
    changelog = ROOT / "CHANGELOG.md"
    sections = re.split(r"(?m)^## ", changelog.read_text()) if changelog.exists() else []
    quoted = " ".join(re.findall(r"`(.*?)`", "".join(sections[1:2]), re.DOTALL))
    parts = re.split(r"[.=(]", key.split()[-1])
    name = parts[min(1, len(parts) - 1)] if key.startswith("python ") else parts[0]
    return bool(re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", quoted))


def main(build: Path, record: bool) -> None:
    new = header_facts(build) | kernel_facts() | python_facts() | command_facts(build)
    old = dict(line.partition(": ")[::2] for line in RECORD.read_text().splitlines())
    if broken := [
        f"{key} {how}" for key, how in breaks(old, new) if not (record and is_announced(key))
    ]:
        sys.exit("\n".join(broken))
    if record:
        lines = (f"{key}: {value}" if value else key for key, value in new.items())
        RECORD.write_text("".join(f"{line}\n" for line in sorted(lines)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), "--record" in sys.argv[2:])
