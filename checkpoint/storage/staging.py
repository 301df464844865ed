"""Make an output folder or file appear whole or not at all."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from olmo_hybrid.checkpoint.errors import OutputExistsError, Refusal, join_names
from olmo_hybrid.checkpoint.storage.documents import read_versioned, to_json
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder, check_relative
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation, local_path

MANIFEST = "olmo_hybrid_manifest.json"
MANIFEST_VERSION = 1
RECEIPT = "parity_receipt.json"
SET_ASIDE = "superseded"


def read_manifest(folder: Folder) -> dict[str, Any]:
    """What a folder says of having been written by us. Empty if it does not."""
    manifest = read_versioned(folder, MANIFEST, MANIFEST_VERSION) or {}
    files = manifest.get("files", [])
    if not isinstance(files, list) or not all(isinstance(file, str) for file in files):
        raise Refusal(
            "damaged_record", f"{folder}/{MANIFEST} is damaged. Restore it, or use another folder."
        )
    for file in files:
        check_relative(file, f"{folder}/{MANIFEST}")
    return manifest


class AtomicOutputDir:
    """An output folder, checked on construction to be free or to be ours to replace.

    A folder that exists stays the same folder, with its mode, group and the user's files. Only
    those that are in the way of a new file, or that `outdated` picks, move to a subfolder.
    """

    def __init__(
        self,
        location: Location,
        kind: str,
        *,
        overwrite: bool,
        inputs: Iterable[Path] = (),
        outdated: Callable[[str], bool] = lambda file: False,
    ) -> None:
        self.path = local_output(location)
        self.notes: list[str] = []
        self._kind, self._overwrite, self._outdated = kind, overwrite, outdated
        self._work = self.path.with_name(f".{self.path.name}.olmo-hybrid-partial")
        self._old, self._new = self._work / "old", self._work / "new"
        for source in inputs:
            if source.resolve().is_relative_to(self.path):
                raise Refusal(
                    "output_is_input",
                    f"{self.path} holds the source. Choose another output folder.",
                )
        # Neither can be taken out of sight by a rename while its files are exchanged.
        if os.path.ismount(self.path) or Path.cwd().is_relative_to(self.path):
            raise Refusal(
                "unwritable_output",
                f"{self.path} is a mount point or holds the current directory. "
                f"Choose a new folder, such as {self.path / kind}.",
            )
        self._holds_earlier_output()

    @contextmanager
    def staged(self, files: list[str], nbytes: int, remembered: dict[str, Any]) -> Iterator[Path]:
        """Give an empty folder to fill with `files`, and move them into place if all goes well.

        The manifest keeps `remembered`.
        """
        with writing(self.path), self._locked():
            self._settle()
            try:
                self._holds_earlier_output()
                self._check_space(nbytes)
                self._make_folder()
                yield self._new
                record = {"version": MANIFEST_VERSION, "kind": self._kind, "files": sorted(files)}
                (self._new / MANIFEST).write_bytes(to_json(record | remembered))
                self._publish()
            finally:
                self._settle()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        from filelock import FileLock, Timeout

        made = [folder for folder in self.path.parents if not folder.exists()]
        # The output may be private, so its draft is.
        self._work.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            lock = FileLock(self._work / "lock", timeout=0).acquire()
        except Timeout:
            raise Refusal(
                "output_locked", f"Another process is writing {self.path}. Wait for it."
            ) from None
        try:
            with lock:
                yield
        finally:
            with suppress(OSError):
                (self._work / "lock").unlink(missing_ok=True)
                for folder in (self._work, *made):
                    folder.rmdir()

    def _holds_earlier_output(self) -> bool:
        if not self.path.exists():
            return False
        if self.path.is_dir() and not os.access(self.path, os.R_OK | os.W_OK | os.X_OK):
            raise Refusal(
                "unwritable_output", f"Cannot write in {self.path}. Check its permissions."
            )
        if self.path.is_dir() and not any(self.path.iterdir()):
            return False
        manifest = read_manifest(LocalFolder(self.path))
        if manifest.get("kind") != self._kind or "files" not in manifest:
            raise OutputExistsError(
                "output_exists",
                f"{self.path} exists and is not an earlier {self._kind} by olmo-hybrid, so it is "
                "never replaced, even with --overwrite. Choose another output folder.",
            )
        if not self._overwrite:
            raise OutputExistsError(
                "output_exists",
                f"{self.path} holds an earlier {self._kind}. Pass --overwrite to replace it.",
            )
        return True

    def _check_space(self, nbytes: int) -> None:
        free = shutil.disk_usage(self._work).free
        if free < nbytes:
            raise Refusal(
                "not_enough_space",
                f"{self.path} needs {nbytes / 1e9:.2f} GB and the disk has {free / 1e9:.2f} "
                "GB free. Free some space or choose another disk.",
            )

    def _make_folder(self) -> None:
        """New files get the group and default permissions that they would get in the output."""
        self._new.mkdir()
        if self.path.exists():
            _inherit(self.path, self._new)
            with suppress(OSError):
                shutil.copystat(self.path, self._new)

    def _publish(self) -> None:
        if self._holds_earlier_output():
            for path in (*self._new.rglob("*"), self._new):
                _flush(path)
        if self.path.exists():
            self.path.rename(self._old)
            self._settle()
        else:
            self._new.rename(self.path)

    def _settle(self) -> None:
        """Finish an exchange that has begun, in this run or a killed one, and drop any draft."""
        if self._old.exists():
            if self.path.exists() and any(self.path.iterdir()):
                raise Refusal(
                    "interrupted_output",
                    f"A killed run left the earlier {self.path} at {self._old}. "
                    "Move one of the two away.",
                )
            if (self._new / MANIFEST).exists():
                self._exchange()
            self._old.rename(self.path)
            _flush(self.path)
            _flush(self.path.parent)
        shutil.rmtree(self._new, ignore_errors=True)

    def _exchange(self) -> None:
        """Each step can be repeated, since the new manifest moves last."""
        old, new = self._old, self._new
        ours = {*read_manifest(LocalFolder(old)).get("files", []), RECEIPT}
        wanted = read_manifest(LocalFolder(new))["files"]
        coming = [file for file in wanted if (new / file).exists()]
        present = (path.relative_to(old).as_posix() for path in (*old.glob("*"), *old.glob("*/*")))
        theirs = {file for file in present if self._outdated(file) and file not in wanted}
        theirs |= {file for file in coming if os.path.lexists(old / file)}
        self._set_aside(sorted(theirs - ours))
        _remove(old, ours - set(wanted))
        for file in (*coming, MANIFEST):
            (old / file).parent.mkdir(parents=True, exist_ok=True)
            _inherit(old / file, new / file)
            shutil.move(new / file, old / file)

    def _set_aside(self, files: list[str]) -> None:
        if files:
            names = (f"{SET_ASIDE}-{number}" for number in count(1))
            name = next(name for name in names if not os.path.lexists(self._old / name))
            for file in files:
                (self._old / name / file).parent.mkdir(parents=True, exist_ok=True)
                (self._old / file).rename(self._old / name / file)
            self.notes.append(
                f"{join_names(files)} belonged with the earlier model, and moved to {self.path / name}."
            )


def write_documents(folder: Path, documents: dict[str, bytes]) -> None:
    """The config comes last, so that what a killed run leaves behind does not load."""
    for name, data in documents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def remove_output(folder: Path) -> None:
    """Delete an output of ours, and its folder unless the user keeps other files there."""
    with writing(folder):
        _remove(folder, {*read_manifest(LocalFolder(folder)).get("files", []), RECEIPT})
        if os.listdir(folder) == [MANIFEST]:
            shutil.rmtree(folder)


def _remove(folder: Path, files: set[str]) -> None:
    """Delete files, and the subfolders that this empties."""
    for file in files:
        if not (folder / file).is_dir():
            (folder / file).unlink(missing_ok=True)
        with suppress(OSError):
            for parent in Path(file).parents[:-1]:
                (folder / parent).rmdir()


def _inherit(earlier: Path, path: Path) -> None:
    """Give a path the group and mode of the one that it replaces, as far as we may."""
    if earlier.exists() and not earlier.is_symlink():
        with suppress(OSError, AttributeError):
            os.chown(path, -1, earlier.stat().st_gid)
        with suppress(OSError):
            shutil.copymode(earlier, path)


def local_output(location: Location) -> Path:
    if ParsedLocation(location).is_url:
        raise Refusal(
            "unwritable_output",
            f"Cannot write to {ParsedLocation(location)}. Give a local path as the output.",
        )
    return local_path(location).resolve()


@contextmanager
def writing(path: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refusal(
            "unwritable_output",
            f"Cannot write {ParsedLocation(path)}: {error.strerror or error}. Free some space, or choose "
            "a place that you can write to.",
        ) from None


def write_file(location: Location, data: bytes, *, follow_link: bool = True) -> None:
    """Replace one file in a single step. Follow a link only where the user named the file."""
    path = local_path(location)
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
            _inherit(path, partial)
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
