"""Talk to the Hub: one commit for each push, with retries and a check of what arrived."""

import hashlib
from collections.abc import Callable, Container, Iterable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import (
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status
from huggingface_hub.utils._xet import abort_xet_session
from huggingface_hub.utils.sha import git_hash

from olmo_hybrid.checkpoint.errors import Fatal, Refusal, listed
from olmo_hybrid.checkpoint.parallel import interruptible
from olmo_hybrid.checkpoint.retries import gate_for, retried
from olmo_hybrid.checkpoint.storage.hub_session import prepare_hub_client
from olmo_hybrid.convert.hf.files import CARD, goes_with_model

from .setbacks import judge_error

T = TypeVar("T")

ATTEMPTS = 5
FIRST_WAIT_SECONDS = 1.0
# hf_xet waits for the answer to its last request without any limit, so the whole upload has one.
UPLOAD_SECONDS = 300
_SLOWEST_BYTES_PER_SECOND = 100_000


def require_token() -> None:
    if not get_token():
        raise Fatal("No Hugging Face token was found. Run `hf auth login`, or set HF_TOKEN.")


class Branch:
    """Only `create_commit` uploads, and with plain paths, so both LFS and Xet can carry it."""

    def __init__(self, repo_id: str, name: str) -> None:
        self.repo_id, self.name, self._api = repo_id, name, HfApi()
        prepare_hub_client()

    @property
    def url(self) -> str:
        return f"{self._api.endpoint}/{self.repo_id}/tree/{self.name}"

    def create_repo(self, *, public: bool) -> bool:
        """Whether the repo is public. One that exists keeps its visibility."""
        api = self._api
        self.repo_id = self._retried(
            lambda: api.create_repo(self.repo_id, private=not public, exist_ok=True)
        ).repo_id
        return not self._retried(lambda: api.model_info(self.repo_id)).private

    def outdated(self, kept: Container[str]) -> list[str]:
        """The files that a push would delete from the branch. Changes nothing."""

        def attempt() -> list[str]:
            try:
                return _outdated(self._files(self.name), kept)
            except (RepositoryNotFoundError, RevisionNotFoundError) as error:
                if error.response.status_code != 404:
                    raise
                return []

        return self._retried(attempt)

    def publish(
        self, folder: Path, digests: dict[str, str], card: Callable[[bytes | None], bytes]
    ) -> tuple[str, list[str]]:
        """Commit the files and `card` of the present card. Gives the commit and what it removed."""

        def attempt() -> tuple[str, list[str], bytes]:
            head = self._head()
            present = self._files(head)
            text = card(self._card(head) if CARD in present else None)
            stale = _outdated(present, digests)
            additions = [CommitOperationAdd(name, folder / name) for name in digests]
            additions.append(CommitOperationAdd(CARD, text))
            self._upload(additions)
            operations = [*additions, *map(CommitOperationDelete, stale)]
            return self._commit(operations, "Upload the model with olmo-hybrid", head), stale, text

        commit, stale, text = self._retried(attempt)
        arrived = self._retried(lambda: self._files(commit))
        wrong = _outdated(arrived, digests)
        wrong += [
            n for n in digests if not _holds(arrived.get(n), digests[n], (folder / n).read_bytes)
        ]
        if not _holds(arrived.get(CARD), hashlib.sha256(text).hexdigest(), lambda: text):
            wrong.append(CARD)
        if wrong:
            raise Refusal(
                f"After the push, {listed(wrong)} on {self.repo_id}@{self.name} differ from "
                "the local files. Do not use that branch until a push succeeds; run this one again."
            )
        return commit, stale

    def _upload(self, additions: list[CommitOperationAdd]) -> None:
        nbytes = sum(addition.upload_info.size for addition in additions)
        upload = partial(self._api.preupload_lfs_files, self.repo_id, additions, revision=self.name)
        try:
            # The library's upload threads cannot be interrupted, and no branch shows their work.
            interruptible(upload, UPLOAD_SECONDS + nbytes / _SLOWEST_BYTES_PER_SECOND)
        except (TimeoutError, KeyboardInterrupt):
            abort_xet_session()
            raise
        except ConnectionError as error:
            # hf_xet drops the words of a denial. Asking for its token ourselves brings them.
            if "xet-write-token" in str(error):
                where = f"{self.repo_id}/xet-write-token/{quote(self.name, safe='')}"
                url = f"{self._api.endpoint}/api/models/{where}"
                hf_raise_for_status(get_session().get(url, headers=build_hf_headers()))
            raise

    def _head(self) -> str:
        api, refs = self._api, self._api.list_repo_refs(self.repo_id)
        if any(tag.name == self.name for tag in refs.tags):
            raise Refusal(f"'{self.name}' is a tag of {self.repo_id}. Choose a branch name.")
        for branch in refs.branches:
            if branch.name == self.name:
                return branch.target_commit
        # Starting from main would serve its weights under this name until the commit lands.
        first = api.list_repo_commits(self.repo_id)[-1].commit_id
        inherited = list(map(CommitOperationDelete, _outdated(self._files(first), ())))
        api.create_branch(self.repo_id, branch=self.name, revision=first)
        # In a squashed or duplicated repo, even the first commit holds a model.
        return self._commit(inherited, "Start without a model", first) if inherited else first

    def _commit(self, operations: list[Any], message: str, parent: str) -> str:
        return self._api.create_commit(
            self.repo_id,
            operations,
            commit_message=message,
            revision=self.name,
            parent_commit=parent,
        ).oid

    def _files(self, commit: str) -> dict[str, RepoFile]:
        tree = self._api.list_repo_tree(self.repo_id, recursive=True, revision=commit)
        return {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}

    def _card(self, commit: str) -> bytes:
        with TemporaryDirectory() as cache:
            path = self._api.hf_hub_download(self.repo_id, CARD, revision=commit, cache_dir=cache)
            return Path(path).read_bytes()

    def _retried(self, action: Callable[[], T]) -> T:
        errors = (httpx.HTTPError, OSError, RuntimeError, ValueError)
        judge, gate = partial(judge_error, self.repo_id), gate_for(self._api.endpoint)
        return retried(action, errors, judge, ATTEMPTS, FIRST_WAIT_SECONDS, gate)


def _outdated(files: Iterable[str], kept: Container[str]) -> list[str]:
    return sorted(name for name in files if goes_with_model(name) and name not in kept)


def _holds(file: RepoFile | None, sha256: str, read: Callable[[], bytes]) -> bool:
    """The Hub gives the SHA-256 of a large file, and git's own id for a small one."""
    if file is None:
        return False
    if file.lfs:
        return file.lfs.sha256 == sha256
    data = read()
    return hashlib.sha256(data).hexdigest() == sha256 and file.blob_id == git_hash(data)
