"""The user's own code that a class or function depends on: its hash, and the files that hold it."""

import ast
import importlib
import importlib.util
import inspect
import re
import site
import sys
import sysconfig
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from zoo.hashing import fingerprint

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_MUTATING_METHODS = ("append", "extend", "insert", "add", "update", "setdefault", "pop", "clear", "remove")


def is_users(value: Any, package: str = "") -> bool:
    """Whether a module, class or function is the user's: outside zoo and the installed libraries, or in `package`."""
    module = value if isinstance(value, ModuleType) else sys.modules.get(getattr(value, "__module__", None) or "")
    name, file = getattr(module, "__name__", "__main__").partition(".")[0], getattr(module, "__file__", None)
    if name in ("zoo", "torch", *sys.builtin_module_names):
        return False
    return name in (package, "__main__") or file is None or not file.startswith(_LIBRARY_FOLDERS)


def code_hash(code: Callable[..., Any]) -> str:
    """A hash of a class or function, and of all the user's functions, classes and constants that it reaches.

    Comments, docstrings, layout and the rest of a file do not count. Stored runs hold these hashes.
    """
    return fingerprint(sorted(_Walk(code).pieces))


def values_read_by(code: Callable[..., Any]) -> dict[str, Any]:
    """The global values and class attributes that the code reads, keyed by expressions such as `args.lr`.

    `code_hash` covers only the statements that made them. A value that the code itself changes is left out.
    """
    walk = _Walk(code)
    return {path: value for path, value in walk.values.items() if not walk.changed & set(re.findall(r"\w+", path))}


def code_files(classes_or_functions: Iterable[Callable[..., Any]]) -> dict[str, Path]:
    """The user's files that these depend on or import, keyed by the relative names under which a copy imports.

    Installed packages are left out, and so is code that has no file, as in a notebook.
    """
    return {file_name(module): Path(str(module.__file__)) for module in code_modules(classes_or_functions)}


def code_modules(classes_or_functions: Iterable[Callable[..., Any]]) -> list[ModuleType]:
    """The modules of `code_files`."""
    reached = [value for code in classes_or_functions for value in _Walk(code).seen.values()]
    queue, modules = [getattr(value, "__module__", "") for value in reached], []
    for name in queue:
        if (module := sys.modules.get(name)) and is_users_file(module) and module not in modules:
            modules.append(module)
            queue.append(name.rpartition(".")[0])
            for node in ast.walk(ast.parse(Path(str(module.__file__)).read_bytes())):
                queue += imported_modules(node, module)
    return modules


def file_name(module: ModuleType) -> str:
    """The name of a module's file among `code_files`, such as `package/module.py`."""
    own = Path(str(module.__file__)).name
    if module.__name__ in ("__main__", "__mp_main__"):
        return own
    return module.__name__.replace(".", "/") + ("/__init__.py" if own == "__init__.py" else ".py")


def is_users_file(value: Any) -> bool:
    """Whether this is a module that comes from a source file of the user's, and not from an installed package."""
    file = (vars(value).get("__file__") if isinstance(value, ModuleType) else None) or ""
    return file.endswith(".py") and not file.startswith(_LIBRARY_FOLDERS) and is_users(value)


def imported_modules(node: ast.AST, module: ModuleType) -> list[str]:
    """The names of the modules that a node of this module may import."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom) and (module.__package__ or not node.level):
        base = importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__)
        return [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return []


class _Walk:
    """Follows the names in some code to their values. `pieces` gets the text of each, and `seen` the values."""

    def __init__(self, code: Any) -> None:
        code = getattr(code, "__func__", code)
        self.package, self.pieces, self.seen = code.__module__.partition(".")[0], set[str](), dict[int, Any]()
        self.root, self.values, self.changed = code, dict[str, Any](), set[str]()
        self.visit(code.__name__, code, None)
        if not isinstance(code, type):
            self.pieces.add(code.__name__)  # all that tells a library's functions apart
            for name, parameter in inspect.signature(code).parameters.items() if inspect.isfunction(code) else ():
                self.visit(name, parameter.default, None)  # as in `lambda x, k=k: k * x`

    def visit(self, name: str, value: Any, scope: dict[str, Any] | None) -> None:
        """Record the value that `name` has in a module's `scope`, and follow it."""
        if _is_constant(value):
            self.pieces.add(f"{name} = {value!r}")
        elif id(value) not in self.seen and not isinstance(value, ModuleType):
            self.seen[id(value)] = value
            if isinstance(value, type):
                self._class(value)
            elif isinstance(function := inspect.unwrap(value) if inspect.isroutine(value) else value, FunctionType):
                self._function(function)
            elif isinstance(value, partial):
                for key, item in (("", value.func), *enumerate(value.args), *value.keywords.items()):
                    self.visit(f"{name}({key})", item, None)
            elif is_users(type(value), self.package):
                self.visit(name, type(value), None)
            if scope is not None:  # a list or an object may change in use, so hash the statement that made it
                for statement in _statements_binding(name, scope):
                    self._code(statement, scope)

    def _class(self, cls: type) -> None:
        if not is_users(cls, self.package):
            return
        for base in cls.__bases__:
            self.visit(base.__name__, base, None)
        tree = _parse(cls)
        if tree is not None:
            self._code(tree, vars(sys.modules[cls.__module__]), follow_functions=False)
        for name, member in vars(cls).items():  # in a notebook a class has no source, but its methods do
            member = getattr(member, "__func__", None) or getattr(member, "fget", None) or member
            if isinstance(member, FunctionType | type) or (tree is None and not name.startswith("_")):
                self.visit(name, member, None)
            if not (name.startswith("_") or callable(member) or hasattr(type(member), "__get__")):
                self.values[f"{cls.__name__}.{name}"] = member

    def _function(self, function: FunctionType) -> None:
        if not is_users(function, self.package):
            return
        code, scope = function.__code__, dict(function.__globals__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # a cell that is still empty
                scope[name] = cell.cell_contents
        if (tree := _parse(function)) is not None:
            is_inline = function is self.root and code.co_name == "<lambda>"  # its source is its whole line
            for part in [node for node in ast.walk(tree) if isinstance(node, ast.Lambda)] if is_inline else [tree]:
                self._code(part, scope)
            return
        self.pieces.add(f"{code.co_code.hex()} {code.co_names} {list(filter(_is_constant, code.co_consts))}")
        for name in scope.keys() & {*code.co_names, *code.co_freevars}:
            self.visit(name, scope[name], None)

    def _code(self, tree: ast.AST, scope: dict[str, Any], follow_functions: bool = True) -> None:
        for node in ast.walk(tree):
            if isinstance(node, _DEFINITIONS) and ast.get_docstring(node) is not None:
                node.body = node.body[1:] or [ast.Pass()]
        self.pieces.add(ast.unparse(tree))
        nodes = list(ast.walk(tree) if follow_functions else _outside_functions(tree))
        own = {node.arg for node in nodes if isinstance(node, ast.arg)}
        own |= {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
        scope = {name: value for name, value in scope.items() if name not in own} | self._imported(nodes, scope)
        for node in nodes:
            if found := self._look_up(node, scope):
                self.visit(*found)
        self._note_values(nodes, scope)

    def _note_values(self, nodes: list[ast.AST], scope: dict[str, Any]) -> None:
        within_longer = set[ast.AST]()  # `args` within `args.lr`
        for node in nodes:  # outer ones first
            if isinstance(node, ast.Attribute | ast.Subscript):
                mutates = getattr(node, "attr", None) in _MUTATING_METHODS
                if (mutates or not isinstance(node.ctx, ast.Load)) and not ast.unparse(node).startswith("self."):
                    target = node if isinstance(node, ast.Attribute) and not mutates else node.value
                    self.changed.add(ast.unparse(target).rpartition(".")[2])
            with suppress(LookupError, AttributeError, TypeError):
                value = _evaluated(node, scope)
                if not (callable(value) or isinstance(value, ModuleType)):
                    if node not in within_longer and not (isinstance(node, ast.Name) and _is_constant(value)):
                        self.values[ast.unparse(node)] = value
                    within_longer.add(getattr(node, "value", node))

    def _look_up(self, node: ast.AST, scope: dict[str, Any]) -> tuple[str, Any, dict[str, Any]] | None:
        """The name, value and scope of `name`, or of `module.name` for a module of the user's."""
        if isinstance(node, ast.Name) and node.id in scope and not node.id.startswith("__"):
            return node.id, scope[node.id], scope
        if isinstance(node, ast.Attribute) and (found := self._look_up(node.value, scope)):
            module = found[1]
            if isinstance(module, ModuleType) and is_users(module, self.package) and node.attr in vars(module):
                return node.attr, vars(module)[node.attr], vars(module)
        return None

    def _imported(self, nodes: list[ast.AST], scope: dict[str, Any]) -> dict[str, Any]:
        """What the imports inside a function bind."""
        bound = {}
        for node in nodes:
            with suppress(ImportError, AttributeError):
                if isinstance(node, ast.Import):
                    for alias in node.names:
                        module, top = importlib.import_module(alias.name), alias.name.partition(".")[0]
                        bound[alias.asname or top] = module if alias.asname else sys.modules[top]
                elif isinstance(node, ast.ImportFrom):
                    module = importlib.import_module("." * node.level + (node.module or ""), scope.get("__package__"))
                    bound |= {alias.asname or alias.name: getattr(module, alias.name) for alias in node.names}
        return bound


def _evaluated(node: ast.AST, scope: dict[str, Any]) -> Any:
    """The value of `name`, `name.key` or `name["key"]`, at any depth. It runs no property and enters no library."""
    if isinstance(node, ast.Name) and not node.id.startswith("__"):
        return scope[node.id]
    if not isinstance(node, ast.Attribute | ast.Subscript):
        raise LookupError
    holder = _evaluated(node.value, scope)
    if isinstance(holder, ModuleType | type) and not is_users(holder):
        raise LookupError
    if isinstance(node, ast.Attribute):
        return vars(holder)[node.attr]
    if not (isinstance(holder, dict | list | tuple) and isinstance(node.slice, ast.Constant)):
        raise LookupError
    return holder[node.slice.value]  # type: ignore[index]


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return isinstance(value, bool | int | float | str | None)


def _parse(value: Any) -> ast.Module | None:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(value)))
    except (OSError, TypeError, SyntaxError):
        return None


def _outside_functions(tree: ast.AST) -> Iterator[ast.AST]:
    yield tree
    for child in ast.iter_child_nodes(tree):
        if not isinstance(child, ast.FunctionDef):
            yield from _outside_functions(child)


def _statements_binding(name: str, scope: dict[str, Any]) -> list[ast.stmt]:
    """The assignments to `name` at the top of a module, or its definition if a decorator made an object of it."""
    module = _parse(sys.modules.get(scope.get("__name__", "")))
    statements: list[ast.stmt] = []
    for statement in module.body if module else ():
        if isinstance(statement, ast.FunctionDef) and statement.name == name:
            statements.append(statement)
        elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            if any(isinstance(node, ast.Name) and node.id == name for target in targets for node in ast.walk(target)):
                statements.append(statement)
    return statements
