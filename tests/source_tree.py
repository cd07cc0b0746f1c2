"""What the source files import and which private names they use, read from their syntax trees."""

import ast
from collections import defaultdict


class SourceTree:
    """Source files, given as their text by their path from the repository's root."""

    def __init__(self, texts):
        self._nodes = {path: list(ast.walk(ast.parse(text))) for path, text in texts.items()}
        self._paths = {module_name(path): path for path in texts}
        self.imports = {path: set(self._imported_by(path)) - {path} for path in texts}
        """The files that each file imports, anywhere in its text and for any purpose."""

    def cycles(self):
        """The largest sets of files in which each imports every other, directly or not."""
        reach = {path: self._reachable_from(path) for path in self.imports}
        cycles = {frozenset(q for q in reach[p] if p in reach[q]) for p in reach}
        return cycles - {frozenset()}

    def private_uses(self):
        """Each (path, name) where a file uses a private name that only other files define."""
        owners = defaultdict(set)
        for path, nodes in self._nodes.items():
            for name in _defined_names(nodes):
                owners[name].add(path)
        return {
            (path, name)
            for path in self._nodes
            for name in self._names_taken_by(path)
            if name.startswith("_") and not name.endswith("__")
            if owners[name] and path not in owners[name]
        }

    def _imported_by(self, path):
        for node in self._nodes[path]:
            if isinstance(node, ast.Import | ast.ImportFrom):
                package = getattr(node, "module", None)
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                for alias in node.names:
                    module = f"{package}.{alias.name}" if package else alias.name
                    if imported := self._paths.get(module) or self._paths.get(package):
                        yield imported

    def _reachable_from(self, path):
        reached, frontier = set(), self.imports[path]
        while frontier:
            reached |= frontier
            frontier = set().union(*(self.imports[p] for p in frontier)) - reached
        return reached

    def _names_taken_by(self, path):
        for node in self._nodes[path]:
            if isinstance(node, ast.Attribute):
                yield node.attr
            elif isinstance(node, ast.ImportFrom) and node.module in self._paths:
                names = [alias.name for alias in node.names]
                yield from (name for name in names if f"{node.module}.{name}" not in self._paths)


def module_name(path):
    parts = path.removeprefix("api/").removesuffix(".py").split("/")
    return ".".join(["startile", *parts]).removesuffix(".__init__")


def _defined_names(nodes):
    """Functions, classes, a module's or a class's variables, and attributes set on `self`."""
    for node in nodes:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield node.name
            case ast.Name(ctx=ast.Store()):
                yield node.id
            case ast.Attribute(value=ast.Name(id="self" | "cls"), ctx=ast.Store()):
                yield node.attr
