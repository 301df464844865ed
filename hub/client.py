"""Talk to the Hub: one commit for each push, with retries and a check of what arrived."""

import hashlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import httpx
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import parse_ratelimit_headers

from olmo_hybrid.checkpoint.errors import Refusal, brief, listed
from olmo_hybrid.convert.model_files import goes_with_model

from .card import CARD

T = TypeVar("T")

ATTEMPTS = 5
FIRST_WAIT_SECONDS = 1.0
_LONGEST_WAIT_SECONDS = 300
# 409 and 412: another push changed the repo in the meantime.
_PASSING_FAULTS = (408, 409, 412, 429)


def require_token() -> None:
    if not get_token():
        raise Refusal("No Hugging Face token was found. Run `hf auth login`, or set HF_TOKEN.")


class Branch:
    """Only `create_commit` uploads, and with plain paths, so both LFS and Xet can carry it."""

    def __init__(self, repo_id: str, name: str) -> None:
        self.repo_id, self.name, self._api = repo_id, name, HfApi()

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

    def publish(
        self, folder: Path, digests: dict[str, str], card: Callable[[bytes | None], bytes]
    ) -> tuple[str, list[str]]:
        """Commit the files and `card` of the present card. Gives the commit and what it removed."""

        def attempt() -> tuple[str, list[str], bytes]:
            head = self._head()
            present = self._files(head)
            text = card(self._card(head) if CARD in present else None)
            stale = sorted(
                name for name in present if goes_with_model(name) and name not in digests
            )
            additions = [CommitOperationAdd(name, folder / name) for name in digests]
            additions.append(CommitOperationAdd(CARD, text))
            operations = [*additions, *map(CommitOperationDelete, stale)]
            return self._commit(operations, "Upload the model with olmo-hybrid", head), stale, text

        commit, stale, text = self._retried(attempt)
        arrived = self._retried(lambda: self._files(commit))
        wrong = [name for name in arrived if goes_with_model(name) and name not in digests]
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

    def _head(self) -> str:
        api, refs = self._api, self._api.list_repo_refs(self.repo_id)
        if any(tag.name == self.name for tag in refs.tags):
            raise Refusal(f"'{self.name}' is a tag of {self.repo_id}. Choose a branch name.")
        for branch in refs.branches:
            if branch.name == self.name:
                return branch.target_commit
        # Starting from main would serve its weights under this name until the commit lands.
        first = api.list_repo_commits(self.repo_id)[-1].commit_id
        inherited = [
            CommitOperationDelete(name) for name in self._files(first) if goes_with_model(name)
        ]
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
        attempt = 0
        while True:
            attempt += 1
            try:
                return action()
            except (httpx.HTTPError, OSError, RuntimeError, ValueError) as error:
                causes = list(_causes(error))
                response = next(
                    (cause.response for cause in causes if hasattr(cause, "response")), None
                )
                status = None if response is None else response.status_code
                if status is None:
                    passing = not isinstance(error, OfflineModeIsEnabled) and any(
                        isinstance(
                            cause, httpx.TransportError | ConnectionError | json.JSONDecodeError
                        )
                        for cause in causes
                    )
                else:
                    passing = status >= 500 or status in _PASSING_FAULTS
                if not passing or attempt == ATTEMPTS:
                    raise Refusal(self._advice(status, passing, error)) from None
                wait = _wait_asked(response) or FIRST_WAIT_SECONDS * 2 ** (attempt - 1)
                time.sleep(min(wait, _LONGEST_WAIT_SECONDS))

    def _advice(self, status: int | None, passing: bool, error: Exception) -> str:
        if status == 401:
            return "The Hub rejected the token (HTTP 401). Run `hf auth login` with a valid one."
        if status == 403:
            return (
                f"The token may not write to {self.repo_id} (HTTP 403). "
                "Use a write token for that namespace, and check its storage quota."
            )
        if passing:
            what = f"answered HTTP {status}" if status else "could not be reached"
            return f"The Hub {what} on each of {ATTEMPTS} tries. Run the same command again later."
        # Upload errors quote signed URLs.
        detail = getattr(error, "server_message", None) or (
            f"HTTP {status}" if status else str(error).split("?")[0]
        )
        return f"The push to {self.repo_id} failed: {brief(detail)}. Mend that and run it again."


def _wait_asked(response: httpx.Response | None) -> int:
    if response is None:
        return 0
    if response.status_code == 429 and (limit := parse_ratelimit_headers(response.headers)):
        return limit.reset_in_seconds
    asked = response.headers.get("Retry-After", "")
    return int(asked) if asked.isdecimal() else 0


def _causes(error: BaseException | None) -> Iterator[Any]:
    while error:
        yield error
        error = error.__cause__


def _holds(file: RepoFile | None, sha256: str, read: Callable[[], bytes]) -> bool:
    """The Hub gives the SHA-256 of a large file, and git's own id for a small one."""
    if file is None:
        return False
    if file.lfs:
        return file.lfs.sha256 == sha256
    data = read()
    return (
        file.blob_id
        == hashlib.sha1(b"blob %d\0%s" % (len(data), data), usedforsecurity=False).hexdigest()
    )
