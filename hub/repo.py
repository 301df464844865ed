"""Read a repo on the Hub, with retries, and so that Ctrl-C never waits for an answer."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import httpx
from huggingface_hub import HfApi
from huggingface_hub.hf_api import RepoFile

from olmo_hybrid.checkpoint.parallel import interruptible
from olmo_hybrid.checkpoint.retries import rate_limiter_for, retried
from olmo_hybrid.checkpoint.storage.folders import too_large
from olmo_hybrid.checkpoint.storage.hub_session import prepare_hub_client
from olmo_hybrid.hub.errors import decide_retry

T = TypeVar("T")

ATTEMPTS = 5
FIRST_WAIT_SECONDS = 1.0
_MAX_SMALL_FILE_BYTES = 64 << 20


class Repo:
    """A model repo. Pass a method that makes only one attempt to `retried`."""

    is_writing = False

    def __init__(self, repo_id: str) -> None:
        self.repo_id = repo_id
        self._api = HfApi()
        prepare_hub_client()

    def commit_of(self, revision: str) -> str:
        """Return the commit that a branch, tag or commit id names. It makes one attempt."""
        info = interruptible(lambda: self._api.model_info(self.repo_id, revision=revision))
        return str(info.sha)

    def files(self, commit: str) -> dict[str, RepoFile]:
        """Return every file in a commit, by path. It makes one attempt."""

        def list_files() -> dict[str, RepoFile]:
            tree = self._api.list_repo_tree(self.repo_id, recursive=True, revision=commit)
            return {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}

        return interruptible(list_files)

    def read(self, commit: str, file: str) -> bytes:
        """Download a file, without leaving it in the user's cache. It makes one attempt."""

        def download() -> bytes:
            with TemporaryDirectory() as cache:
                path = self._api.hf_hub_download(
                    self.repo_id, file, revision=commit, cache_dir=cache
                )
                return Path(path).read_bytes()

        return interruptible(download)

    def read_small(self, commit: str, file: RepoFile) -> bytes:
        """Download a file, with retries. One that is too large to hold in memory is refused."""
        if file.size > _MAX_SMALL_FILE_BYTES:
            raise too_large(f"{file.path} of {self.repo_id}", _MAX_SMALL_FILE_BYTES)
        return self.retried(lambda: self.read(commit, file.path))

    def sha256(self, commit: str, file: RepoFile) -> str:
        """Return a file's SHA-256. The Hub lists it only for large files, so others are read."""
        if file.lfs:
            return file.lfs.sha256
        return hashlib.sha256(self.read_small(commit, file)).hexdigest()

    def retried(self, action: Callable[[], T]) -> T:
        """Call `action` until it succeeds. Raise a `Refusal` if it keeps failing or is denied."""
        errors = (httpx.HTTPError, OSError, RuntimeError, ValueError)
        decide = partial(decide_retry, self.repo_id, self.is_writing)
        limiter = rate_limiter_for(self._api.endpoint)
        return retried(action, errors, decide, ATTEMPTS, FIRST_WAIT_SECONDS, limiter)
