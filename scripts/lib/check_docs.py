#!/usr/bin/env python3
"""check_docs.py XML: checks the reference that Doxygen wrote to XML, and the manual.

Run it from the root of the tree.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

NAME = re.compile(r"(?<![\w-])(?:covey|COVEY)_(?!_)\w+")
HEADERS = sorted(Path("include/covey").iterdir())
PAGES = [Path("README.md"), *sorted(Path("docs").glob("*.md"))]


def undocumented_functions(xml: Path) -> Iterator[str]:
    for page in sorted(xml.glob("*_8*h.xml")):
        for function in ElementTree.parse(page).iterfind(".//memberdef[@kind='function']"):
            parts = function.findall("briefdescription/*") + function.findall(
                "detaileddescription/*"
            )
            if not parts:
                place = function.findall("location")[0].attrib
                name = function.findtext("name")
                yield f"include/{place['file']}:{place['line']}: nothing documents {name}()"


def without_code(page: Path) -> str:
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", without_code(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links() -> Iterator[str]:
    linked = set()
    for page in PAGES:
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", without_code(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                yield f"{page}: the link to {link} leads nowhere"
            if page == PAGES[0]:
                linked.add(target)
    yield from (f"README.md: no link to {page}" for page in PAGES[1:] if page not in linked)


def known_names() -> set[str]:
    """Those of the headers' code, the settings, the metrics, and the bindings' own."""
    sources = [*HEADERS, *Path("launcher").rglob("*.c"), *Path("bindings").glob("**/*.rs")]
    code = re.sub(r"/\*.*?\*/", "", "".join(path.read_text() for path in sources), flags=re.DOTALL)
    settings = "".join(path.read_text() for path in Path("runtime/base/settings").glob("*.def"))
    variables = re.findall(r"^SETTING\((\w+), (?!LIMIT)", settings, re.MULTILINE)
    metrics = re.findall(r'"(\w+)",\s+"(?:gauge|counter)"', code)
    names = [*(f"COVEY_{name}" for name in variables), *(f"covey_{name}" for name in metrics)]
    return {*NAME.findall(code), *names, "COVEY_SOMETHING"}


def unknown_names() -> Iterator[str]:
    known = known_names()
    for page in [*PAGES, *HEADERS, *Path("proto/covey").glob("*.proto"), Path("launcher/covey.1")]:
        for name in sorted(set(NAME.findall(page.read_text())) - known):
            if not (name.endswith("_") and any(each.startswith(name) for each in known)):
                yield f"{page}: nothing is named {name}"


def unknown_messages() -> Iterator[str]:
    """The first column of the troubleshooting tables quotes the code; "…" skips a part."""
    folders = "runtime", "rdma", "actors", "launcher"
    code = "".join(path.read_text() for name in folders for path in Path(name).glob("**/*.[ch]"))
    code = re.sub(r'"\s+"', "", code)
    page = Path("docs/troubleshooting.md")
    for cell in re.findall(r"^\| (`.*?) \|", page.read_text(), re.MULTILINE):
        for quote in re.findall("`(.*?)`", cell):
            if not all(part.strip() in code for part in quote.split("…")):
                yield f"{page}: no message says '{quote}'"


if __name__ == "__main__":
    faults = [*undocumented_functions(Path(sys.argv[1])), *broken_links()]
    faults += [*unknown_names(), *unknown_messages()]
    sys.exit("\n".join(faults) or None)
