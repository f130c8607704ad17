#!/usr/bin/env python3
"""interface.py BUILD [--record]: compares a build's interface with record/, or rewrites that.

record/libcovey.abi.gz is abidw's account of the exports' types. record/interface.txt has a line
for each fact that abidiff does not see or takes for harmless; every one must still be true.
"""

import gzip
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
HEADERS = ROOT / "include/covey"
ABI = ROOT / "tests/compat/record/libcovey.abi.gz"
FACTS = ROOT / "tests/compat/record/interface.txt"

# The private headers with numbers that travel on the wire, and those numbers' names.
WIRE_NUMBERS = {
    "actor/actor.h": "ROOT_ACTOR|ACTOR_KEYED",
    "actor/keyed.h": "KEY_INCARNATIONS",
    "actor/letter.h": "SMALL_MESSAGE_BYTES",
    "actor/request.h": r"OPERATION_(?!TOTAL)\w+",
    "base/handshake.h": r"PURPOSE_\w+",
    "net/frame.h": r"FRAME_[A-Z_]+",
    "net/peer.h": "PORT_OF_AGENT",
    "launcher/session.h": "DAEMON_PORT",
    "rdma/core/attach.h": "BUFFER_GENERATION",
    "rdma/tcp/lane.h": "TCP_BATCH_PIECES",
    "rdma/verbs/diagnose.h": "VERBS_(?:GOOD|WARNING|FAULT)",
    "rdma/verbs/gid.h": r"GID_(?!UNUSED|LIST|TEXT)\w+",
    "rdma/verbs/pairing.h": "PAIRING_(?:RAILS|SUBNET|ALL)",
}
MACRO = r"#define (COVEY_(?!_)\w*[^\W_])(\(.*?\))? (.+)"  # neither protoc-c's nor private
MACRO_SAMPLES = ["COVEY_GPU(3)", "COVEY_SECONDS(3)", "COVEY_MILLISECONDS(3)"]
MAY_CHANGE = {"COVEY_BACKEND_MINOR"}

Facts = dict[str, str]


def output_of(*command: str | Path, source: str | None = None) -> str:
    return subprocess.run(
        command, input=source, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def compiler(build: Path) -> list[str]:
    folders = [ROOT / "include", build / "proto", ROOT, ROOT / "runtime"]
    return ["cc", "-std=gnu11", "-D_GNU_SOURCE", *(f"-I{path}" for path in folders), "-xc", "-"]


def evaluate(build: Path, includes: str, expressions: Facts) -> Facts:
    prints = "".join(f'printf("%lld\\n", (long long)({each}));\n' for each in expressions.values())
    source = f"{includes}#include <stdio.h>\nint main(void) {{ {prints} }}"
    with tempfile.TemporaryDirectory() as folder:
        output_of(*compiler(build), "-o", f"{folder}/values", source=source)
        return dict(zip(expressions, output_of(f"{folder}/values").split(), strict=True))


def field_names(body: str) -> Iterator[str]:
    for declaration in body.split(";")[:-1]:
        pointer = re.search(r"\(\*(\w+)\)", declaration)
        plain = re.sub(r"\[.*?\]", "", declaration)
        yield from [pointer[1]] if pointer else re.findall(r"(\w+)\s*(?:,|$)", plain)


def includes_of(build: Path) -> str:
    headers = [*sorted(HEADERS.glob("*.h")), *sorted(build.glob("proto/*/*.pb-c.h"))]
    return "".join(f'#include "{path}"\n' for path in headers)


def library_facts(build: Path) -> Facts:
    library = build / "libcovey.so"
    symbols = re.findall(r" (\w+)@@(\S+)", output_of("nm", "-D", "--defined-only", library))
    soname = re.findall(r"SONAME +(\S+)", output_of("objdump", "-p", library))[0]
    return {f"symbol {name}": version for name, version in symbols} | {"soname": soname}


def header_facts(build: Path) -> Facts:
    includes = includes_of(build)
    code = output_of(*compiler(build), "-E", "-P", source=includes)
    numbers = {f"constant {name}": name for name in MACRO_SAMPLES}
    for body in re.findall(r"\benum\b\s*\w*\s*\{(.*?)\}", code, re.DOTALL):
        for name in re.findall(r"(?:^|,)\s*((?:COVEY|WIRE)_\w+)", body):
            numbers[f"constant {name}"] = name
    for name, body in re.findall(r"\bstruct ((?:covey|Covey)_\w+)\s*\{(.*?)\}", code, re.DOTALL):
        numbers[f"sizeof {name}"] = f"sizeof(struct {name})"
        for field in field_names(body):
            numbers[f"offset {name}.{field}"] = f"offsetof(struct {name}, {field})"
    facts = {f"inline {name}": "" for name in re.findall(r"inline \w+ (covey_\w+)\(", code)}
    facts |= {f"type {name}": "" for name in re.findall(r"typedef \w+ (covey_\w+)", code)}

    macros = output_of(*compiler(build), "-E", "-dM", source=includes)
    for name, parameters, body in re.findall(MACRO, macros):
        if parameters:
            facts[f"macro {name}"] = f"{parameters.count(',') + 1} parameters"
        elif re.search("__attribute__|static|,", body):
            facts[f"macro {name}"] = ""
        else:
            numbers[f"constant {name}"] = name
    for name in MAY_CHANGE:
        del numbers[f"constant {name}"]
    return facts | evaluate(build, includes, numbers)


def wire_facts(build: Path) -> Facts:
    """One header at a time, since the layers reuse each other's private names."""
    facts: Facts = {}
    for header, pattern in WIRE_NUMBERS.items():
        path = next(path for path in (ROOT / header, ROOT / "runtime" / header) if path.exists())
        names = re.findall(rf"^(?:#define |    )({pattern})\b", path.read_text(), re.MULTILINE)
        facts |= evaluate(build, f'#include "{header}"\n', {f"wire {name}": name for name in names})
    return facts


def kernel_facts() -> Facts:
    """The calls of device.cuh, with the types of their results and parameters."""
    calls = (HEADERS / "device.cuh").read_text().partition("---- Resumable forms")[2]
    calls = re.sub(r"@cond.*?@endcond", "", calls, flags=re.DOTALL)
    return {
        f"kernel {name}": " ".join([result, *re.sub(r"\s*\w+(?=[,)])", "", parameters).split()])
        for result, name, parameters in re.findall(r"COVEY_DEVICE_FN (\w+) (\w+)(\([^)]*\))", calls)
    }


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


def growing_structs(facts: Facts) -> dict[str, int]:
    """Those that start with their size, and that size."""
    sizes = {
        key.split()[1]: int(value) for key, value in facts.items() if key.startswith("sizeof ")
    }
    return {name: size for name, size in sizes.items() if facts.get(f"offset {name}.size") == "0"}


def fact_breaks(old: Facts, new: Facts) -> Iterator[str]:
    growing = growing_structs(old)
    for key, value in old.items():
        if key not in new:
            yield f"{key} is gone"
        elif key.removeprefix("sizeof ") in growing and int(new[key]) > int(value):
            continue
        elif new[key] != value:
            yield f"{key} was '{value}', and is '{new[key]}'"
    for key in sorted(new.keys() - old.keys()):
        field = re.match(r"offset (\w+)\.", key)
        if field and int(new[key]) < int(old.get(f"sizeof {field[1]}", 0)):
            yield f"{key} is new, and lies within the struct's old size"


def abi_of(build: Path, facts: Facts) -> str:
    """abidw reads a stub that points to each export and type: the library's own debugging
    information would bring in what its opaque structs hold."""
    names = re.findall(r"^(?:symbol|type) (covey_(?!_)\w+)", "\n".join(facts), re.MULTILINE)
    names += re.findall(r"^sizeof (Covey\w+)", "\n".join(facts), re.MULTILINE)
    source = includes_of(build) + "".join(f"__typeof__({name}) *{name}_;\n" for name in names)
    left_out = "architecture corpus-path comp-dir-path elf-needed show-locs parameter-names"
    with tempfile.NamedTemporaryFile() as stub:
        output_of(*compiler(build), "-g", "-shared", "-fPIC", "-o", stub.name, source=source)
        return output_of("abidw", *(f"--no-{what}" for what in left_out.split()), stub.name)


def abi_breaks(abi: str, growing: dict[str, int]) -> Iterator[str]:
    """Appended fields are cut off first: a suppression would hide the struct's other changes."""
    corpus = ElementTree.fromstring(abi)
    for struct in corpus.iter("class-decl"):
        bits = 8 * growing.get(struct.attrib["name"], sys.maxsize)
        if int(struct.get("size-in-bits", 0)) > bits:
            struct.set("size-in-bits", str(bits))
            for member in struct.findall("data-member"):
                if int(member.attrib["layout-offset-in-bits"]) >= bits:
                    struct.remove(member)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "old").write_bytes(gzip.decompress(ABI.read_bytes()))
        ElementTree.ElementTree(corpus).write(f"{folder}/new")
        command = ["abidiff", "--no-default-suppression", "--no-added-syms", "old", "new"]
        verdict = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True)
    if verdict.returncode:
        yield f"abidiff says:\n{verdict.stdout}"


def main(build: Path, record: bool) -> None:
    facts = library_facts(build) | header_facts(build) | kernel_facts()
    facts |= wire_facts(build) | command_facts(build)
    abi = abi_of(build, facts)
    if record:
        lines = (f"{key}: {value}" if value else key for key, value in facts.items())
        FACTS.write_text("".join(f"{line}\n" for line in sorted(lines)))
        ABI.write_bytes(gzip.compress(abi.encode(), mtime=0))
        return
    old = dict(line.partition(": ")[::2] for line in FACTS.read_text().splitlines())
    if breaks := [*fact_breaks(old, facts), *abi_breaks(abi, growing_structs(old))]:
        sys.exit("\n".join(breaks))


if __name__ == "__main__":
    main(Path(sys.argv[1]), "--record" in sys.argv[2:])
