"""Checks the layers of docs/architecture.md: who includes whom, and who imports whom. Usage: layers.py [ROOT]"""

import ast
import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# What each folder of src/ may include. It may also include whatever those may.
BELOW = {
    "base": [],
    "os": ["base"],
    "probe": ["os"],
    "resolve": ["probe"],
    "explain": ["probe"],
    "build": ["resolve"],
    "runtime": ["os"],
    "exec": ["build"],
    "check": ["build", "runtime"],
    "wheel": ["check"],
    "model": ["os"],
    "engine": ["model", "runtime"],
    "host": ["build", "engine"],
    "bridge": ["build", "engine", "explain"],
    "cli": ["exec", "explain", "wheel"],
}
# These must work where torch is not installed.
WITHOUT_TORCH = ("opsmith.__main__", "opsmith.loader", "opsmith.llm")
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def reach(start: str, edges: dict[str, list[str]]) -> set[str]:
    reached, waiting = set(), [start]
    while waiting:
        if (node := waiting.pop()) not in reached:
            reached.add(node)
            waiting += edges.get(node, [])
    return reached


def layer_of(root: Path, file: Path) -> str:
    """The folder of src/, the op or "common", or "include"."""
    top, folder, *_ = file.relative_to(root).parts
    return top if top == "include" else f"{top}/{folder}"


def layers_open_to(layer: str) -> set[str]:
    top, _, folder = layer.partition("/")
    below = {f"src/{name}" for name in reach(folder, BELOW)} if top == "src" else set()
    return {layer, "include", *below, *(["ops/common"] if top == "ops" else [])}


def include_faults(root: Path) -> Iterator[str]:
    for folder in root.glob("src/*/"):
        if folder.is_dir() and folder.name not in BELOW:
            yield f"src/{folder.name} has no place in the layers of tools/layers.py"
    tops = [root / top for top in ("include", "ops", "src")]
    for file in sorted(file for top in tops for file in top.rglob("*.[hc]*")):
        layer = layer_of(root, file)
        for name in INCLUDE.findall(file.read_text(encoding="utf-8")):
            places = [folder / name for folder in (file.parent, root / layer, *tops)]
            header = next((place.resolve() for place in places if place.is_file()), None)
            if header and layer_of(root, header) not in layers_open_to(layer):
                yield f"{file.relative_to(root)} includes {name}, but {layer} may not use {layer_of(root, header)}"


def imports_in(node: ast.AST, package: str, with_functions: bool) -> Iterator[str]:
    """Dotted names. Those that only type checkers import do not count."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        base = [package.rsplit(".", node.level - 1)[0]] if node.level else []
        yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)
    elif with_functions or not isinstance(node, ast.FunctionDef):
        is_for_types = isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)
        for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
            yield from imports_in(child, package, with_functions)


def import_graph(root: Path, with_functions: bool) -> dict[str, list[str]]:
    """From each of our modules to the modules of ours, and the packages of others, that it imports."""
    files = {
        ".".join(file.relative_to(root / "python").with_suffix("").parts).removesuffix(".__init__"): file
        for file in sorted(root.glob("python/**/*.py*"))
        if file.suffix in (".py", ".pyi")
    }

    def module_of(name: str) -> str:
        return name if name in files or "." not in name else module_of(name.rpartition(".")[0])

    graph = {}
    for module, file in files.items():
        package = module if file.stem == "__init__" else module.rpartition(".")[0]
        names = imports_in(ast.parse(file.read_text(encoding="utf-8")), package, with_functions)
        graph[module] = sorted({module_of(name) for name in names} - {module})
    return graph


def import_faults(root: Path) -> Iterator[str]:
    try:
        # An import inside a function hides a circle from Python, but not from the reader.
        graphlib.TopologicalSorter(import_graph(root, with_functions=True)).prepare()
    except graphlib.CycleError as error:
        yield f"a circle of imports: {' -> '.join(reversed(error.args[1]))}"
    at_import = import_graph(root, with_functions=False)
    for module in at_import:
        if module.startswith(WITHOUT_TORCH) and "torch" in reach(module, at_import):
            yield f"importing {module} imports torch"


if __name__ == "__main__":
    checkout = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parents[1]).resolve()
    sys.exit("\n".join([*include_faults(checkout), *import_faults(checkout)]) or None)
