"""Users' own modules: importing them, hashing their code, and running them as they were at submission."""

import ast
import hashlib
import linecache
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from importlib import import_module
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source, find_spec, resolve_name, spec_from_loader
from pathlib import Path
from typing import Any

from ssl3d.core.errors import BadInput
from ssl3d.core.files import read_document, write_document

FORMAT = 1
_FROZEN = "SSL3D_FROZEN_PLUGINS"
"""This variable names the file that `freeze_plugins` wrote, for a job and the processes that it starts."""
_NEVER_OWN = {"ssl3d", "torch", *sys.stdlib_module_names}


@dataclass(frozen=True)
class ModuleSource:
    """The text of a Python module, and the file that it was read from."""

    path: str
    text: str

    @cached_property
    def tree(self) -> ast.Module:
        try:
            return ast.parse(self.text)
        except SyntaxError:  # Python reports it if the module is ever imported.
            return ast.parse("")


_sources: dict[str, ModuleSource] = {}
"""Each module's text as this process first read it, so that a later edit does not change a hash."""


@cache
def code_hash(kind: type) -> str | None:
    """Return a hash of the modules that define a plugin's class and of their helpers. ssl3d's have none.

    Comments, docstrings, layout and file names do not enter it.
    """
    sources = _with_helpers(base.__module__ for base in kind.__mro__ if _is_plugin(base, kind))
    codes = sorted(code for source in sources.values() if (code := _code_of(source.tree.body)) != "[]")
    return hashlib.sha256("\n".join(codes).encode()).hexdigest()[:8] if codes else None


def _is_plugin(base: type, kind: type) -> bool:
    return _is_own(base.__module__, {_package(kind.__module__)})


def import_plugins() -> None:
    """Import the modules that `SSL3D_PLUGINS` names, which register components of their own."""
    if frozen := os.environ.get(_FROZEN):
        _serve(frozen)
    for module in _named():
        try:
            import_module(module)
        except ModuleNotFoundError as error:
            raise BadInput(
                f"SSL3D_PLUGINS names '{module}', which cannot be imported: {error}. "
                "Install it, or add its folder to PYTHONPATH."
            ) from None


def freeze_plugins(path: Path) -> None:
    """Store the plugins and their helpers as this process has read them, if there are any."""
    if sources := _with_helpers(_named()):
        write_document(path, {"modules": {name: asdict(x) for name, x in sources.items()}}, version=FORMAT)


def use_frozen_plugins(path: Path) -> None:
    """Take the modules that `freeze_plugins` stored from there. Call it before any plugin is imported."""
    if path.exists():
        os.environ[_FROZEN] = str(path)


def _named() -> list[str]:
    return os.environ.get("SSL3D_PLUGINS", "").replace(",", " ").split()


class _Frozen(MetaPathFinder, SourceLoader):  # type: ignore[misc]
    """An importer of stored texts. A module keeps its `__file__`, and so finds the data files beside it."""

    def __init__(self, sources: Mapping[str, ModuleSource]) -> None:
        self.sources, self.texts = sources, {source.path: source.text for source in sources.values()}

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return spec_from_loader(name, self) if name in self.sources else None

    def get_filename(self, name: str) -> str:
        return self.sources[name].path

    def get_data(self, path: str) -> bytes:
        return self.texts[path].encode() if path in self.texts else Path(path).read_bytes()

    def get_code(self, name: str) -> Any:
        source = self.sources[name]
        # Tracebacks and Triton read the text from here. An entry without a time is never renewed.
        linecache.cache[source.path] = len(source.text), None, source.text.splitlines(True), source.path
        return compile(source.text, source.path, "exec", dont_inherit=True)


@cache
def _serve(path: str) -> None:
    stored = read_document(Path(path), version=FORMAT, remedy="Launch again.")["modules"]
    sources = {name: ModuleSource(**source) for name, source in stored.items()}
    _sources.update(sources)
    sys.meta_path.insert(0, _Frozen(sources))


def _with_helpers(modules: Iterable[str]) -> dict[str, ModuleSource]:
    """Return those modules, and all of the user's own that they import, at the top or in a function."""
    pending = list(modules)
    packages, followed, found = set(map(_package, pending)), set[str](), dict[str, ModuleSource]()
    while pending:
        if (name := pending.pop()) in followed or not _is_own(name, packages):
            continue
        followed.add(name)
        if source := _read(name):
            pending += _imports(name, source)
            # A package's `__init__` runs first. What that imports is no helper, but the other plugins.
            parents = [name.rsplit(".", depth)[0] for depth in range(name.count(".") + 1)]
            found |= {parent: text for parent in parents if (text := _read(parent))}
    return found


def _package(module: str) -> str:
    return module.partition(".")[0]


def _is_own(module: str, packages: set[str]) -> bool:
    """Tell whether a module is in one of the plugins' `packages`, or else is no installed library."""
    if (top := _package(module)) in _NEVER_OWN:
        return False
    if top in packages:
        return True
    spec = _find(top)
    places = [spec.origin] if spec and spec.origin else (spec and spec.submodule_search_locations) or []
    return any({"site-packages", "dist-packages"}.isdisjoint(Path(place).parts) for place in places)


def _read(name: str) -> ModuleSource | None:
    if name not in _sources:
        spec = _find(name)
        path = spec.origin if spec else getattr(sys.modules.get(name), "__file__", None)  # as `__main__` has
        if path and path.endswith(".py") and Path(path).is_file():
            _sources[name] = ModuleSource(str(Path(path).absolute()), decode_source(Path(path).read_bytes()))
    return _sources.get(name)


def _find(name: str) -> ModuleSpec | None:
    """Return where a module is, without importing it or its package."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    if not (parent := name.rpartition(".")[0]):
        return find_spec(name)
    folders = (spec := _find(parent)) and spec.submodule_search_locations
    # By its last part alone, since a namespace package would look its parent up among the imported.
    return PathFinder.find_spec(name.rpartition(".")[2], list(folders)) if folders else None


def _imports(name: str, source: ModuleSource) -> Iterator[str]:
    """Yield every name that a module's imports could stand for."""
    package = name if Path(source.path).stem == "__init__" else name.rpartition(".")[0]

    def absolute(module: str) -> str:
        is_outside = len(module) - len(module.lstrip(".")) > package.count(".") + bool(package)
        return name if is_outside else resolve_name(module, package)

    for node in ast.walk(source.tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                base = absolute("." * level + (module or ""))
                inner = [f"{base}.{alias.name}" for alias in names]
                # `from . import helper` takes nothing from the package but that module.
                yield from inner if all(x in _sources or _find(x) for x in inner) else [base, *inner]
            case ast.Call(
                ast.Name("import_module") | ast.Attribute(_, "import_module"), [ast.Constant(str(text)), *_]
            ):
                yield absolute(text)


def _code_of(node: Any) -> str:
    """Spell out a syntax tree without its docstrings. Empty fields are left out, since Pythons add those."""
    if isinstance(node, list):
        return f"[{','.join(_code_of(item) for item in node if not _does_nothing(item))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = ((field, _code_of(value)) for field, value in ast.iter_fields(node))
    return f"{type(node).__name__}({','.join(f'{k}={x}' for k, x in fields if x not in ('None', '[]'))})"


def _does_nothing(node: Any) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
