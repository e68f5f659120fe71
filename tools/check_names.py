"""Fails where a scheduler or a mainloop is tested by name outside its own folder and the registries.

Other code must ask a part what it can do. It may not compare with a part's name, look one up or match on one, nor
import a part's own module.
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

import gemmery
from gemmery.kernels.mainloops.registry import MAINLOOPS
from gemmery.kernels.schedulers.registry import SCHEDULERS

ROOT = Path(gemmery.__file__).parent
CLASSES = {**MAINLOOPS, **SCHEDULERS}
FOLDERS = {name: each.__module__.rpartition(".")[0] for name, each in CLASSES.items()}
PRIVATE = {FOLDERS[name] if name in MAINLOOPS else CLASSES[name].__module__: name for name in CLASSES}
"""The packages and modules that define the parts. Schedulers share a folder, and so have a module each."""


def _tested(node: ast.AST) -> list[ast.AST]:
    """The expressions that a node decides by."""
    match node:
        case ast.Compare():
            return [node.left, *node.comparators]
        case ast.MatchValue():
            return [node.value]
        case ast.Dict():
            return [key for key in node.keys if key]
        case ast.Call(func=ast.Attribute(attr="startswith" | "endswith" | "get")):
            return list(node.args[:1])
    return []


def faults(text: str, module: str) -> Iterator[tuple[int, str]]:
    """Each line that names a part, with that part."""
    if module.endswith(".registry"):
        return
    foreign = {name for name, folder in FOLDERS.items() if not f"{module}.".startswith(f"{folder}.")}
    for node in ast.walk(ast.parse(text)):
        named = {leaf.value for each in _tested(node) for leaf in ast.walk(each) if isinstance(leaf, ast.Constant)}
        # The command line has workloads with names such as "grouped", so there the scheduler must be mentioned too.
        if module.startswith("gemmery.cli") and named and "scheduler" not in ast.unparse(node):
            named -= set(SCHEDULERS)
        if isinstance(node, ast.Dict) and len(named & set(CLASSES)) < 2:  # A table of parts has several.
            continue
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [".".join(filter(None, (getattr(node, "module", None), alias.name))) for alias in node.names]
            named = {name for owner, name in PRIVATE.items() for path in paths if f"{path}.".startswith(f"{owner}.")}
        yield from ((node.lineno, name) for name in sorted(foreign & named))


def main() -> None:
    found = [
        f"{path}:{line}: ask the part what it can do, and not whether it is {name!r}"
        for path in sorted(ROOT.rglob("*.py"))
        for line, name in faults(path.read_text("utf-8"), ".".join(path.relative_to(ROOT.parent).with_suffix("").parts))
    ]
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
