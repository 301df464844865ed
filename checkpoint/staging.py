"""Make an output folder or file appear whole or not at all."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .documents import read_versioned, to_json
from .errors import Refusal
from .folders import LocalFolder, Location, is_url, public_name

MANIFEST = "olmo_hybrid_manifest.json"
MANIFEST_VERSION = 1


class Destination:
    """An output folder, checked on construction to be free or to be ours to replace.

    `replaceable` says which files of an earlier output go with it besides those that its
    manifest lists. Anything else that the user put there is carried over.
    """

    def __init__(
        self,
        location: Location,
        kind: str,
        *,
        overwrite: bool,
        inputs: Iterable[Path] = (),
        replaceable: Callable[[str], bool] = lambda file: False,
    ) -> None:
        self.path = local_output(location)
        self._kind, self._overwrite, self._replaceable = kind, overwrite, replaceable
        self._work = self.path.with_name(f".{self.path.name}.olmo-hybrid-partial")
        for source in inputs:
            if source.resolve().is_relative_to(self.path):
                raise Refusal(f"{self.path} holds the source. Choose another output folder.")
        # Neither can be swapped for the finished folder by a rename.
        if os.path.ismount(self.path) or Path.cwd().is_relative_to(self.path):
            raise Refusal(
                f"{self.path} is a mount point or holds the current directory. "
                f"Choose a new folder, such as {self.path / kind}."
            )
        self._earlier_files()

    @contextmanager
    def staged(self, files: list[str], nbytes: int) -> Iterator[Path]:
        """Give an empty folder to fill with `files`, and move it into place if all goes well."""
        from filelock import FileLock, Timeout

        new = self._work / "new"
        made = [folder for folder in self.path.parents if not folder.exists()]
        with writing(self.path):
            self._work.mkdir(parents=True, exist_ok=True)
            try:
                lock = FileLock(self._work / "lock", timeout=0).acquire()
            except Timeout:
                raise Refusal(f"Another process is writing {self.path}. Wait for it.") from None
            try:
                with lock:
                    try:
                        self._clear_leftovers()
                        self._earlier_files()
                        self._check_space(nbytes)
                        new.mkdir()
                        yield new
                        record = {
                            "version": MANIFEST_VERSION,
                            "kind": self._kind,
                            "files": sorted(files),
                        }
                        (new / MANIFEST).write_bytes(to_json(record))
                        self._publish(new)
                    finally:
                        self._clear_leftovers()
            finally:
                with suppress(OSError):
                    (self._work / "lock").unlink(missing_ok=True)
                    for folder in (self._work, *made):
                        folder.rmdir()

    def _earlier_files(self) -> list[str] | None:
        """The files of the earlier output that would be replaced, if there is one."""
        if not self.path.exists() or (self.path.is_dir() and not any(self.path.iterdir())):
            return None
        manifest = read_versioned(LocalFolder(self.path), MANIFEST, MANIFEST_VERSION)
        if not manifest or manifest.get("kind") != self._kind or "files" not in manifest:
            raise Refusal(
                f"{self.path} exists and is not an earlier {self._kind} by olmo-hybrid, so it is "
                "never replaced, even with --overwrite. Choose another output folder."
            )
        if not self._overwrite:
            raise Refusal(
                f"{self.path} holds an earlier {self._kind}. Pass --overwrite to replace it."
            )
        return [MANIFEST, *manifest["files"]]

    def _check_space(self, nbytes: int) -> None:
        free = shutil.disk_usage(self._work).free
        if free < nbytes:
            raise Refusal(
                f"{self.path} needs {nbytes / 1e9:.2f} GB and the disk has {free / 1e9:.2f} "
                "GB free. Free some space or choose another disk."
            )

    def _clear_leftovers(self) -> None:
        old, new = self._work / "old", self._work / "new"
        if old.exists() and not self.path.exists():
            # An earlier run stopped between its two renames.
            old.rename(self.path)
        shutil.rmtree(new, ignore_errors=True)
        if old.exists():
            # Renamed first, so that a half-deleted output is never taken for one to restore.
            shutil.rmtree(old.rename(new), ignore_errors=True)

    def _publish(self, new: Path) -> None:
        earlier = self._earlier_files()
        if earlier is not None:
            self._carry_over(new, set(earlier))
            for path in (*new.rglob("*"), new):
                _flush(path)
        if self.path.exists():
            self.path.rename(self._work / "old")
        new.rename(self.path)
        if earlier is not None:
            _flush(self.path.parent)

    def _carry_over(self, new: Path, earlier: set[str]) -> None:
        for path in self.path.rglob("*"):
            file = path.relative_to(self.path).as_posix()
            if file in earlier or self._replaceable(file) or (new / file).exists():
                continue
            if path.is_symlink() or path.is_file():
                (new / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, new / file, follow_symlinks=False)


def remove_output(folder: Path, also: list[str]) -> None:
    """Delete an output of ours, and its folder unless the user keeps other files there."""
    manifest = read_versioned(LocalFolder(folder), MANIFEST, MANIFEST_VERSION) or {}
    ours = {*manifest.get("files", []), *also}
    with writing(folder):
        for path in sorted(folder.rglob("*"), reverse=True):
            if path.relative_to(folder).as_posix() in ours:
                path.unlink()
            elif path.is_dir() and not any(path.iterdir()):
                path.rmdir()
        if os.listdir(folder) == [MANIFEST]:
            shutil.rmtree(folder)


def local_output(location: Location) -> Path:
    if is_url(location):
        raise Refusal(f"Cannot write to {public_name(location)}. Give a local path as the output.")
    return Path(location).expanduser().resolve()


@contextmanager
def writing(path: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refusal(
            f"Cannot write {path}: {error.strerror or error}. Free some space, or choose a place "
            "that you can write to."
        ) from None


def write_file(location: Location, data: bytes, *, follow_link: bool = True) -> None:
    """Replace one file in a single step. Follow a link only where the user named the file."""
    path = Path(location).expanduser()
    with writing(location):
        if follow_link:
            if path.is_char_device() or path.is_fifo():
                path.write_bytes(data)
                return
            path = local_output(location)
        partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    if path.is_symlink() or (os.name == "nt" and path.is_dir()):
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
