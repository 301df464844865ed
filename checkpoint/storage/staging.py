"""Write an output folder or file atomically: it appears complete, or not at all."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olmo_hybrid.checkpoint.errors import OutputExistsError, Refusal, join_names
from olmo_hybrid.checkpoint.records import parse_record
from olmo_hybrid.checkpoint.storage.documents import read_versioned, to_json
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder, check_relative
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation, local_path

MANIFEST = "olmo_hybrid_manifest.json"
MANIFEST_VERSION = 1
RECEIPT = "parity_receipt.json"
SET_ASIDE = "superseded"


@dataclass(frozen=True)
class Manifest:
    """The record that marks a folder as our output. A folder without one has the defaults."""

    kind: str | None = None
    """One of `export`, `import` and `average`."""
    files: list[str] | None = None
    """The files that we wrote, which `--overwrite` may delete."""
    told: Any = None
    """The options that an export was made with. The converter validates them."""
    ingredients: list[dict[str, Any]] | None = None
    """The checkpoints that an average was made from."""


def read_manifest(folder: Folder) -> Manifest:
    """Return a folder's manifest, or an empty one if we did not write the folder."""
    document = read_versioned(folder, MANIFEST, MANIFEST_VERSION)
    if document is None:
        return Manifest()
    where = f"{folder}/{MANIFEST}"
    manifest = parse_record(Manifest, document, where, "Restore it, or use another folder.")
    for file in manifest.files or []:
        check_relative(file, where)
    return manifest


class AtomicOutputDir:
    """An output folder that is filled as a hidden draft and then moved into place.

    If the folder holds an earlier output, it keeps its mode, its group and the user's own files.
    A user's file that has the name of a new file, or that is outdated, moves to a subfolder.

    Args:
        location: The output folder. It must be new, empty or an earlier output of this kind.
        kind: What the output is, such as `export`. The manifest records it.
        overwrite: Whether an earlier output may be replaced.
        inputs: The paths that are being read. The output folder may not contain any of them.
        outdated: Says whether a user's file belongs to the earlier model.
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
        self._kind = kind
        self._overwrite = overwrite
        self._is_outdated = outdated
        self._work_dir = self.path.with_name(f".{self.path.name}.olmo-hybrid-partial")
        self._earlier = self._work_dir / "old"
        self._draft = self._work_dir / "new"
        for source in inputs:
            if source.resolve().is_relative_to(self.path):
                raise Refusal(
                    "output_is_input",
                    f"{self.path} holds the source.",
                    "Choose another output folder.",
                )
        # The folder is renamed while its files are replaced, which these two do not allow.
        if os.path.ismount(self.path) or Path.cwd().is_relative_to(self.path):
            raise Refusal(
                "unwritable_output",
                f"{self.path} is a mount point or holds the current directory.",
                f"Choose a new folder, such as {self.path / kind}.",
            )
        self._holds_earlier_output()

    @contextmanager
    def staged(self, files: list[str], nbytes: int, remembered: dict[str, Any]) -> Iterator[Path]:
        """Yield an empty folder to fill. If the block succeeds, move its files into place.

        Args:
            files: The names of the files that the block writes.
            nbytes: The disk space that they need.
            remembered: Further fields of the `Manifest`.
        """
        with writing(self.path), self._locked():
            self._finish_replacement()
            try:
                self._holds_earlier_output()
                self._check_space(nbytes)
                self._create_draft()
                yield self._draft
                record = {"version": MANIFEST_VERSION, "kind": self._kind, "files": sorted(files)}
                (self._draft / MANIFEST).write_bytes(to_json(record | remembered))
                self._publish()
            finally:
                self._finish_replacement()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        from filelock import FileLock, Timeout

        new_parents = [folder for folder in self.path.parents if not folder.exists()]
        # The output may be private, so only the owner may read the draft.
        self._work_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            lock = FileLock(self._work_dir / "lock", timeout=0).acquire()
        except Timeout:
            raise Refusal(
                "output_locked",
                f"Another process is writing {self.path}.",
                "Wait until it has finished.",
            ) from None
        try:
            with lock:
                yield
        finally:
            with suppress(OSError):
                (self._work_dir / "lock").unlink(missing_ok=True)
                for folder in (self._work_dir, *new_parents):
                    folder.rmdir()

    def _holds_earlier_output(self) -> bool:
        """Return whether an earlier output will be replaced. Raise an error if it may not be."""
        if not self.path.exists():
            return False
        if self.path.is_dir() and not os.access(self.path, os.R_OK | os.W_OK | os.X_OK):
            raise Refusal(
                "unwritable_output", f"Cannot write in {self.path}.", "Check its permissions."
            )
        if self.path.is_dir() and not any(self.path.iterdir()):
            return False
        manifest = read_manifest(LocalFolder(self.path))
        if manifest.kind != self._kind or manifest.files is None:
            raise OutputExistsError(
                "output_exists",
                f"{self.path} exists and is not an earlier {self._kind} by olmo-hybrid, so it is "
                "never replaced, even with --overwrite.",
                "Choose another output folder.",
            )
        if not self._overwrite:
            raise OutputExistsError(
                "output_exists",
                f"{self.path} holds an earlier {self._kind}.",
                "Pass --overwrite to replace it.",
            )
        return True

    def _check_space(self, nbytes: int) -> None:
        free = shutil.disk_usage(self._work_dir).free
        if free < nbytes:
            raise Refusal(
                "not_enough_space",
                f"{self.path} needs {nbytes / 1e9:.2f} GB and the disk has {free / 1e9:.2f} "
                "GB free.",
                "Free some space or choose another disk.",
            )

    def _create_draft(self) -> None:
        """Create the draft folder so that its files get the output folder's group and defaults."""
        self._draft.mkdir()
        if self.path.exists():
            _copy_permissions(self.path, self._draft)
            with suppress(OSError):
                shutil.copystat(self.path, self._draft)

    def _publish(self) -> None:
        if self._holds_earlier_output():
            for path in (*self._draft.rglob("*"), self._draft):
                _flush(path)
        if self.path.exists():
            self.path.rename(self._earlier)
            self._finish_replacement()
        else:
            self._draft.rename(self.path)

    def _finish_replacement(self) -> None:
        """Finish a replacement that this run or a killed run has begun, and delete any draft."""
        if self._earlier.exists():
            if self.path.exists() and any(self.path.iterdir()):
                raise Refusal(
                    "interrupted_output",
                    f"A killed run left the earlier {self.path} at {self._earlier}.",
                    "Move one of the two away.",
                )
            if (self._draft / MANIFEST).exists():
                self._move_files_in()
            self._earlier.rename(self.path)
            _flush(self.path)
            _flush(self.path.parent)
        shutil.rmtree(self._draft, ignore_errors=True)

    def _move_files_in(self) -> None:
        """Move the draft's files into the earlier output.

        The manifest moves last, so a later run can repeat this if the process is killed.
        """
        earlier = self._earlier
        draft = self._draft
        our_files = _files_we_wrote(earlier)
        new_files = read_manifest(LocalFolder(draft)).files or []
        to_move = [file for file in new_files if (draft / file).exists()]

        in_the_way = {file for file in to_move if os.path.lexists(earlier / file)}
        for path in (*earlier.glob("*"), *earlier.glob("*/*")):
            file = path.relative_to(earlier).as_posix()
            if self._is_outdated(file) and file not in new_files:
                in_the_way.add(file)
        self._set_aside(sorted(in_the_way - our_files))
        _remove(earlier, our_files - set(new_files))

        for file in (*to_move, MANIFEST):
            (earlier / file).parent.mkdir(parents=True, exist_ok=True)
            _copy_permissions(earlier / file, draft / file)
            shutil.move(draft / file, earlier / file)

    def _set_aside(self, files: list[str]) -> None:
        """Move a user's files to a new subfolder, and add a note that says so."""
        if not files:
            return
        number = 1
        while os.path.lexists(self._earlier / f"{SET_ASIDE}-{number}"):
            number += 1
        subfolder = f"{SET_ASIDE}-{number}"
        for file in files:
            target = self._earlier / subfolder / file
            target.parent.mkdir(parents=True, exist_ok=True)
            (self._earlier / file).rename(target)
        self.notes.append(
            f"{join_names(files)} belonged with the earlier model, "
            f"and moved to {self.path / subfolder}."
        )


def write_documents(folder: Path, documents: dict[str, bytes]) -> None:
    """Write small files in order. Put the config last, so that an unfinished model cannot load."""
    for name, data in documents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def remove_output(folder: Path) -> None:
    """Delete an output of ours, and its folder unless the user keeps other files there."""
    with writing(folder):
        _remove(folder, _files_we_wrote(folder))
        if os.listdir(folder) == [MANIFEST]:
            shutil.rmtree(folder)


def _files_we_wrote(folder: Path) -> set[str]:
    files = read_manifest(LocalFolder(folder)).files or []
    return {*files, RECEIPT}


def _remove(folder: Path, files: set[str]) -> None:
    """Delete files, and the subfolders that this empties."""
    for file in files:
        if not (folder / file).is_dir():
            (folder / file).unlink(missing_ok=True)
        with suppress(OSError):
            for parent in Path(file).parents[:-1]:
                (folder / parent).rmdir()


def _copy_permissions(earlier: Path, path: Path) -> None:
    """Give a path the group and mode of the one that it replaces, where that is permitted."""
    if earlier.exists() and not earlier.is_symlink():
        with suppress(OSError, AttributeError):
            os.chown(path, -1, earlier.stat().st_gid)
        with suppress(OSError):
            shutil.copymode(earlier, path)


def local_output(location: Location) -> Path:
    """Return the absolute path of an output. Raise an error if the location is a URL."""
    if ParsedLocation(location).is_url:
        raise Refusal(
            "unwritable_output",
            f"Cannot write to {ParsedLocation(location)}.",
            "Give a local path as the output.",
        )
    return local_path(location).resolve()


@contextmanager
def writing(path: Location) -> Iterator[None]:
    """Turn an `OSError` in this block into an error that says that `path` cannot be written."""
    try:
        yield
    except OSError as error:
        raise Refusal(
            "unwritable_output",
            f"Cannot write {ParsedLocation(path)}: {error.strerror or error}.",
            "Free some space, or choose a folder that you can write to.",
        ) from None


def write_file(location: Location, data: bytes, *, follow_link: bool = True) -> None:
    """Create or replace one file atomically.

    Args:
        location: The file's path.
        data: Its new contents.
        follow_link: Write through a symbolic link or to a pipe. Use this only for a path that
            the user has named.
    """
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
            _copy_permissions(path, partial)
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
