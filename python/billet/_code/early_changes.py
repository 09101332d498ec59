"""Finds what the program changed in a module before it imported Billet, and so before imports were recorded.

The module's source is the only record of the values that its import set, so the current values are compared with it.
"""

import ast
import dis
import inspect
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

from . import imports
from .names import Absent, Key, globals_of, is_own_path

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_LITERAL_PARTS = (ast.Constant, ast.List, ast.Tuple, ast.Set, ast.Dict, ast.BinOp, ast.UnaryOp)


class Evidence:
    """The attributes that the program's code had assigned and read by the time it imported Billet."""

    def __init__(self, running: list[tuple[CodeType, int]]) -> None:
        self.assigned: set[str] = set()
        self.read: set[str] = set()
        self._texts: set[str] = set()
        for code, offset in running:
            if is_own_path(code.co_filename) and not code.co_filename.startswith(("<frozen", _PACKAGE)):
                self._add(code, offset)
        self._add_called_functions()
        if "setattr" in self.read:
            self.assigned |= self._texts

    def _add(self, code: CodeType, end: float) -> None:
        for instruction in dis.get_instructions(code):
            if instruction.offset >= end:
                return
            if isinstance(instruction.argval, CodeType):
                self._add(instruction.argval, float("inf"))
            elif instruction.opname in ("STORE_ATTR", "STORE_GLOBAL"):
                self.assigned.add(instruction.argval)
            elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_NAME", "LOAD_GLOBAL"):
                self.read.add(instruction.argval)
            elif instruction.opname == "LOAD_CONST":
                constants = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
                self._texts |= {text.lstrip("-").replace("-", "_") for text in constants if isinstance(text, str)}

    def _add_called_functions(self) -> None:
        """Also scans the own modules' functions that the code names, since `config.load(path)` may change globals."""
        modules, seen = [globals_of(module) for module in imports.own_modules().values()], set[str]()
        while names := self.read - seen:
            seen |= names
            for value in (module[name] for module in modules for name in names & module.keys()):
                if type(value) is FunctionType and is_own_path(value.__code__.co_filename):
                    self._add(value.__code__, float("inf"))

    def suggests_change(self, name: str, value: object) -> bool:
        return name in self.assigned or (name in self.read and isinstance(value, dict | list | set))


def _run_at_import(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, (*_FUNCTIONS, ast.ClassDef)):
            yield from _run_at_import(child)


def _bound_names(nodes: list[ast.AST]) -> Counter[str]:
    """How often the import assigns each name, or may change its value in place."""
    names: Counter[str] = Counter()
    for node in nodes:
        match node:
            case ast.Name(name, ast.Store() | ast.Del()) | ast.alias(asname=str(name)) | ast.alias(name):
                names[name.partition(".")[0]] += 1
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                names[name] += 1
            case ast.Subscript(ast.Name(name), ctx=ast.Store()) | ast.Call(ast.Attribute(ast.Name(name))):
                names[name] += 1
    return names


def _literal(expression: ast.expr) -> object:
    """Evaluates an expression made only of constants, operators and `dict(...)`. Returns `Absent` for any other."""
    for node in ast.walk(expression):
        is_dict = isinstance(node, ast.Call) or (isinstance(node, ast.Name) and node.id == "dict")
        if isinstance(node, ast.expr) and not isinstance(node, _LITERAL_PARTS) and not is_dict:
            return Absent
    return eval(compile(ast.Expression(expression), "<literal>", "eval"), {})


def _made_from_defaults(expression: ast.expr, scope: ast.Module | ast.ClassDef) -> ast.ClassDef | None:
    """The class, if the expression is like `Options()` and no method of that class sets fields."""
    match expression:
        case ast.Call(ast.Name(name), [], []):
            for kind in scope.body:
                if isinstance(kind, ast.ClassDef) and kind.name == name:
                    methods = {node.name for node in kind.body if isinstance(node, ast.FunctionDef)}
                    return None if kind.bases or methods & {"__init__", "__post_init__"} else kind
    return None


def _assignments(scope: ast.Module | ast.ClassDef) -> Iterator[tuple[ast.expr, ast.expr]]:
    for statement in scope.body:
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                yield from zip(targets, values, strict=True)
            case ast.Assign([target], value) | ast.AnnAssign(target, value=ast.expr() as value):
                yield target, value


def _literals(scope: ast.Module | ast.ClassDef, path: Key, reassigned: set[str]) -> dict[Key, object]:
    """The value of each name that the import sets once and to a literal."""
    found, bound = {}, _bound_names(list(_run_at_import(scope)))
    for target, value in _assignments(scope):
        if not isinstance(target, ast.Name) or bound[target.id] != 1 or target.id in reassigned:
            continue
        if (literal := _literal(value)) is not Absent:
            found[(*path, target.id)] = literal
        elif kind := _made_from_defaults(value, scope):
            found.update(_literals(kind, (*path, target.id), set()))
    for statement in scope.body:
        if isinstance(statement, ast.ClassDef):
            found.update(_literals(statement, (*path, statement.name), set()))
    return found


def _set_by_calls(tree: ast.Module, nodes: list[ast.AST]) -> set[str]:
    """The globals that the import may set through the module's own functions."""
    called = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    if not any(function.name in called for function in functions):
        return set()
    return {name for it in functions for node in ast.walk(it) if isinstance(node, ast.Global) for name in node.names}


def _process_start() -> float:
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def _all_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _all_code(constant)


def _was_edited(path: str, tree: ast.Module, values: Mapping[Key, object]) -> bool:
    """Whether the module's functions are no longer those of its file."""
    if os.path.exists(path) and os.stat(path).st_ctime < _process_start() - 1:
        return False
    compiled = set(_all_code(compile(tree, path, "exec", dont_inherit=True)))
    functions = [inspect.unwrap(value) for value in values.values() if isinstance(value, FunctionType)]
    codes = [function.__code__ for function in functions if isinstance(function, FunctionType)]
    return any(code.co_filename == path and code not in compiled for code in codes)


def find(module: ModuleType, values: Mapping[Key, object], evidence: Evidence) -> set[Key]:
    """Returns the keys in `values` whose values may differ from what the module's source sets."""
    path = module.__file__ or ""
    text = imports.texts.get(os.path.abspath(path))
    if text is None or not isinstance(module.__loader__, SourceFileLoader):
        return set()
    tree = ast.parse(text, path)
    if _was_edited(path, tree, values):
        return {key for key in values if len(key) == 2}
    nodes = list(_run_at_import(tree))
    set_by_calls, bound = _set_by_calls(tree, nodes), _bound_names(nodes)
    literals = _literals(tree, (module.__name__,), set_by_calls)
    has_unknown_names = "*" in bound or b"globals()" in text

    def has_changed(key: Key, value: object) -> bool:
        if key in literals:
            return type(value) is not type(literals[key]) or not _is_equal(value, literals[key])
        is_new = len(key) == 2 and key[1] not in bound and key[1] not in set_by_calls and not has_unknown_names
        return is_new or evidence.suggests_change(key[-1], value)

    return {key for key, value in values.items() if has_changed(key, value)}


def _is_equal(value: object, literal: object) -> bool:
    try:
        return bool(value == literal)
    except (TypeError, ValueError, RuntimeError):
        # An array inside a container has no truth value.
        return False
