"""Fail if modules import each other, directly or through others: `python scripts/check_import_cycles.py src`.

Every import counts, also one under `TYPE_CHECKING`, inside a function, or in the stub of a lazily loaded package.
import-linter's `acyclic_siblings` asks another question: it treats a whole subpackage as one module.
"""

import ast
import sys
from collections.abc import Container, Iterator
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path


def imports_of(source: str, package: str, modules: Container[str]) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (name if (name := f"{base}.{alias.name}") in modules else base for alias in node.names)


def import_graph(root: Path) -> dict[str, set[str]]:
    files = {
        path: ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        for path in sorted([*root.rglob("*.py"), *root.rglob("*.pyi")])
    }
    graph: dict[str, set[str]] = {module: set() for module in files.values()}
    for path, module in files.items():
        package = ".".join(path.parent.relative_to(root).parts)
        graph[module].update(imports_of(path.read_text(encoding="utf-8"), package, graph))
    return graph


def cycles_in(graph: dict[str, set[str]]) -> Iterator[list[str]]:
    """Each cycle in the order of its imports. One import is removed from it before the next is sought."""
    while True:
        try:
            TopologicalSorter({module: sorted(imports) for module, imports in graph.items()}).prepare()
        except CycleError as error:
            cycle = error.args[1][::-1]
            graph[cycle[0]].remove(cycle[1])
            yield cycle
        else:
            return


if __name__ == "__main__":
    modules = import_graph(Path(sys.argv[1]))
    if not modules:
        sys.exit(f"{sys.argv[1]} holds no module")
    if found := [f"import cycle: {' -> '.join(cycle)}" for cycle in cycles_in(modules)]:
        sys.exit("\n".join(found))
    print(f"No import cycle among {len(modules)} modules.")
