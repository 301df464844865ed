"""Find the files that a port's code imports and reads."""

import ast
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import packages_distributions
from importlib.util import find_spec, source_from_cache
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

# transformers runs a folder's code from a copy in this package.
_COPIES = "transformers_modules"
_SYSTEM_FOLDERS = ("/dev", "/etc", "/proc", "/sys", "/usr/lib", "/usr/share")
# These read back the kernels that they compiled, or the source code that they show.
_TOOLS = ("triton", "torch._dynamo", "torch._inductor", "torch.utils.cpp_extension", "linecache")
# safetensors opens files in Rust, where Python's audit hooks see nothing.
_SAFETENSORS_MODULES = ("safetensors", "safetensors.numpy", "safetensors.torch")


@dataclass
class FileReads:
    """What a port's code has used so far."""

    read: set[Path] = field(default_factory=set)
    """The files that it opened to read, besides those of installed packages."""
    written: set[Path] = field(default_factory=set)

    @property
    def modules(self) -> list[Path]:
        """transformers' copies of the port's files that have been imported."""
        files = [getattr(module, "__file__", None) for module in _copied_modules().values()]
        return sorted(Path(file) for file in files if file and Path(file).name != "__init__.py")


_watchers: list[FileReads] = []


@contextmanager
def watch_file_reads() -> Iterator[FileReads]:
    """Record the files that a port's code opens within this block."""
    _add_audit_hook()
    reads = FileReads()
    with ExitStack() as stack:
        # A port that was imported earlier in this process has to run its top-level code again.
        imported_earlier = _copied_modules()
        for name in imported_earlier:
            del sys.modules[name]
        stack.callback(sys.modules.update, imported_earlier)

        safe_open = _audited(sys.modules["safetensors"].safe_open)
        for name in _SAFETENSORS_MODULES:
            stack.enter_context(patch(f"{name}.safe_open", safe_open))
        _watchers.append(reads)
        stack.callback(_watchers.pop)
        yield reads


def uninstalled_imports(file: Path) -> list[str]:
    """Return the modules that a file imports by absolute name, and that no package installed."""
    names: set[str] = set()
    # A file that cannot be parsed cannot be imported either.
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and node.level == 0:
                names.add(node.module)
    packages = {name.partition(".")[0] for name in names}
    return sorted(package for package in packages if _is_uninstalled(package))


def _is_uninstalled(package: str) -> bool:
    """Return whether a module can be imported only because of this process's search path."""
    if package in sys.stdlib_module_names:
        return False
    try:
        spec = find_spec(package)
    except ValueError:
        # It is in `sys.modules`, but no import put it there.
        return True
    if spec is None:
        # The port ran without it, so it is optional.
        return False
    places = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
    if all(_is_installed(Path(place).resolve()) for place in places):
        return False
    # An editable install keeps its files outside site-packages.
    return package not in packages_distributions()


def _copied_modules() -> dict[str, Any]:
    modules = dict(sys.modules)
    return {name: module for name, module in modules.items() if name.startswith(f"{_COPIES}.")}


def _audited(safe_open: Callable[..., Any]) -> Callable[..., Any]:
    def audited_open(filename: Any, *args: Any, **kwargs: Any) -> Any:
        _on_audit_event("open", (filename, "r", os.O_RDONLY))
        return safe_open(filename, *args, **kwargs)

    return audited_open


@cache
def _add_audit_hook() -> None:
    """Add the hook once, because Python cannot remove it again."""
    sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, arguments: tuple) -> None:
    if event != "open" or not _watchers:
        return
    file, _, flags = arguments
    if isinstance(file, int) or not _is_asked_by_port(sys._getframe()):
        return
    path = Path(os.path.realpath(os.fsdecode(file)))
    if path.suffix == ".pyc":
        with suppress(ValueError):
            path = Path(source_from_cache(str(path)))
    if path.name == "__init__.py" and _COPIES in path.parts:
        # transformers writes these, to make its copies a package.
        return
    reads = _watchers[-1]
    if flags & (os.O_WRONLY | os.O_CREAT):
        reads.written.add(path)
    elif os.path.isfile(path) and path not in reads.written and not _is_installed(path):
        reads.read.add(path)


def _is_asked_by_port(frame: FrameType | None) -> bool:
    """Return whether a port's code is running, and no library is busy with its own files."""
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(f"{_COPIES}."):
            return True
        if module.startswith(_TOOLS) or frame.f_code.co_name == "<module>":
            return False
        frame = frame.f_back
    return False


def _is_installed(path: Path) -> bool:
    return any(path.is_relative_to(folder) for folder in _installed_folders())


@cache
def _installed_folders() -> list[Path]:
    folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return [Path(folder).resolve() for folder in (*folders, *_SYSTEM_FOLDERS)]
