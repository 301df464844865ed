"""Write a branch on the Hub: one commit for each push, and a check of what arrived."""

import hashlib
from collections.abc import Callable, Container, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, get_token
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status
from huggingface_hub.utils._xet import abort_xet_session
from huggingface_hub.utils.sha import git_hash

from olmo_hybrid.checkpoint.errors import FatalError, Refusal, join_names
from olmo_hybrid.checkpoint.parallel import TaskStoppedError, interruptible
from olmo_hybrid.checkpoint.storage.documents import parse_object
from olmo_hybrid.convert.hf.files import CARD, RECEIPT, belongs_to_model
from olmo_hybrid.hub.card import Card
from olmo_hybrid.hub.release import Release
from olmo_hybrid.hub.repo import Repo, T
from olmo_hybrid.hub.setbacks import VALIDATE_CARD_PATH

# hf_xet waits for the answer to its last request without any limit, so the whole upload has one.
UPLOAD_SECONDS = 300
_SLOWEST_BYTES_PER_SECOND = 100_000


def require_token() -> None:
    if not get_token():
        raise FatalError("No Hugging Face token was found. Run `hf auth login`, or set HF_TOKEN.")


def full_repo_id(repo_id: str) -> str:
    """Return the id with its namespace. A bare name belongs to the user who is logged in."""
    return repo_id if "/" in repo_id else f"{Branch(repo_id, 'main').user_name()}/{repo_id}"


def check_card(repo_id: str, release: Release) -> None:
    """Raise `FatalError` if the Hub rejects the metadata that the options give. Creates nothing."""
    branch = Branch(repo_id, "main")
    card = Card(repo_id, branch.name, release).without_model().encode()
    branch.retried(lambda: branch.validate_card(card))


class Contents(NamedTuple):
    """What a branch is to hold."""

    card: Callable[[bytes | None], bytes]
    """Takes the present card."""
    documents: dict[str, bytes]
    files: dict[str, tuple[Path, str]]
    """Each with its SHA-256."""
    check_unchanged: Callable[[], object] = lambda: None


class Published(NamedTuple):
    commit: str
    removed: list[str]
    changed: bool


class Branch(Repo):
    """Only `create_commit` uploads, and with plain paths, so both LFS and Xet can carry it."""

    is_written = True

    def __init__(self, repo_id: str, name: str) -> None:
        super().__init__(repo_id)
        self.name = name

    @property
    def url(self) -> str:
        return f"{self._api.endpoint}/{self.repo_id}/tree/{self.name}"

    def user_name(self) -> str:
        return str(self.retried(lambda: interruptible(self._api.whoami))["name"])

    def validate_card(self, card: bytes) -> None:
        """Have the Hub check a card's metadata."""
        # `ModelCard.validate` would send it to huggingface.co, whatever HF_ENDPOINT says.
        post = partial(
            get_session().post,
            self._api.endpoint + VALIDATE_CARD_PATH,
            json={"content": card.decode(), "repoType": "model"},
            headers=build_hf_headers(),
        )
        hf_raise_for_status(interruptible(post))

    def ensure_repo(self, card: bytes, *, public: bool) -> bool:
        """Create the repo if it is missing and the Hub accepts `card`. Return whether it is public.

        A repo that exists keeps its visibility.
        """
        look_up = partial(self._api.model_info, self.repo_id)
        info = self.retried(lambda: _unless_repo_is_missing(look_up))
        # The Hub limits creations by the day, and counts those of a repo that exists too.
        if info is None:
            self.retried(lambda: self.validate_card(card))
            create = partial(self._api.create_repo, self.repo_id, private=not public, exist_ok=True)
            self.retried(lambda: interruptible(create))
            info = self.retried(lambda: interruptible(look_up))
        self.repo_id = info.id
        return not info.private

    def exists_with(self, files: dict[str, str]) -> bool:
        """Ask the Hub whether the branch holds these files, given as name to SHA-256.

        It must hold no other model file. A card, a receipt or a user's own file may be there too.
        """
        head = self.retried(self._head)
        if head is None:
            return False
        present = self.retried(lambda: self.files(head))
        if not files.keys() <= present.keys() or _outdated(present, {*files, RECEIPT}):
            return False
        return all(self.sha256(head, present[name]) == digest for name, digest in files.items())

    def receipt(self) -> dict[str, Any] | None:
        """Return the parity receipt on the branch, or None without a repo, branch or receipt."""
        head = self.retried(self._head)
        if head is None:
            return None
        file = self.retried(lambda: self.files(head)).get(RECEIPT)
        if file is None:
            return None
        return parse_object(self.read_small(head, file), f"{RECEIPT} of {self.repo_id}@{self.name}")

    def outdated(self, kept: Container[str]) -> list[str]:
        """The files that a push would delete from the branch. Changes nothing."""
        head = self.retried(self._head)
        return [] if head is None else _outdated(self.retried(lambda: self.files(head)), kept)

    def others(self) -> list[str]:
        """The repo's other branches, but for those whose first push has not landed."""
        refs, first = interruptible(partial(self._api.list_repo_refs, self.repo_id)), self._first()
        return [b.name for b in refs.branches if b.name != self.name and b.target_commit != first]

    def publish(self, contents: Contents) -> Published:
        """Commit the contents, and delete what is left of any earlier model."""
        heads, documents = [], dict(contents.documents)
        kept = {*contents.files, *contents.documents}

        def attempt() -> tuple[str, list[str]]:
            head = self._head()
            # Starting from main would serve its weights under this name until the commit lands.
            start = head or self._first()
            present = self.files(start)
            documents[CARD] = contents.card(self.read(start, CARD) if CARD in present else None)
            self.validate_card(documents[CARD])
            if head is None:
                head = self._create_branch(start)
                present = self.files(head)
            heads.append(head)
            # A card alone never takes a model's place.
            stale = _outdated(present, kept) if contents.files else []
            additions = [CommitOperationAdd(name, data) for name, data in documents.items()]
            additions += [
                CommitOperationAdd(name, path) for name, (path, _) in contents.files.items()
            ]
            self._upload(additions)
            contents.check_unchanged()
            _check_uploaded_hashes(additions, contents)
            operations = [*additions, *map(CommitOperationDelete, stale)]
            what = "model" if contents.files else "card"
            return self._commit(operations, f"Upload the {what} with olmo-hybrid", head), stale

        commit, stale = self.retried(attempt)
        arrived = self.retried(lambda: self.files(commit))
        wrong = _outdated(arrived, kept) if contents.files else []
        for name, (path, digest) in contents.files.items():
            wrong += [] if _holds(arrived.get(name), digest, path.read_bytes) else [name]
        for name, data in documents.items():
            digest = hashlib.sha256(data).hexdigest()
            wrong += [] if _holds(arrived.get(name), digest, partial(bytes, data)) else [name]
        if wrong:
            raise Refusal(
                f"After the push, {join_names(wrong)} on {self.repo_id}@{self.name} differ from "
                "the local files. Do not use that branch until a push succeeds; run this one again."
            )
        return Published(commit, stale, commit != heads[0])

    def _upload(self, additions: list[CommitOperationAdd]) -> None:
        nbytes = sum(addition.upload_info.size for addition in additions)
        upload = partial(self._api.preupload_lfs_files, self.repo_id, additions, revision=self.name)
        try:
            # The library's upload threads cannot be interrupted, and no branch shows their work.
            interruptible(upload, UPLOAD_SECONDS + nbytes / _SLOWEST_BYTES_PER_SECOND)
        except (TimeoutError, KeyboardInterrupt, TaskStoppedError):
            abort_xet_session()
            raise
        except ConnectionError as error:
            # hf_xet drops the words of a denial. Asking for its token ourselves brings them.
            if "xet-write-token" in str(error):
                where = f"{self.repo_id}/xet-write-token/{quote(self.name, safe='')}"
                url = f"{self._api.endpoint}/api/models/{where}"
                hf_raise_for_status(get_session().get(url, headers=build_hf_headers()))
            raise

    def _head(self) -> str | None:
        """Return the branch's last commit, or None if the repo or the branch is missing."""
        refs = _unless_repo_is_missing(partial(self._api.list_repo_refs, self.repo_id))
        if refs is None:
            return None
        if any(tag.name == self.name for tag in refs.tags):
            raise Refusal(f"'{self.name}' is a tag of {self.repo_id}. Choose a branch name.")
        for branch in refs.branches:
            if branch.name == self.name:
                return branch.target_commit
        return None

    def _create_branch(self, first: str) -> str:
        """Create the branch at the repo's first commit, and return its head."""
        inherited = list(map(CommitOperationDelete, _outdated(self.files(first), ())))
        interruptible(
            lambda: self._api.create_branch(self.repo_id, branch=self.name, revision=first)
        )
        # In a squashed or duplicated repo, even the first commit holds a model.
        return self._commit(inherited, "Start without a model", first) if inherited else first

    def _first(self) -> str:
        return interruptible(partial(self._api.list_repo_commits, self.repo_id))[-1].commit_id

    def _commit(self, operations: list[Any], message: str, parent: str) -> str:
        return interruptible(
            lambda: self._api.create_commit(
                self.repo_id,
                operations,
                commit_message=message,
                revision=self.name,
                parent_commit=parent,
            )
        ).oid


def _check_uploaded_hashes(additions: list[CommitOperationAdd], contents: Contents) -> None:
    """Refuse to commit unless the bytes that were uploaded have the expected hashes.

    Xet's server believes whichever SHA-256 the client gives it. hf_xet computes one from the bytes
    that it sends, but only if `upload_info` has none, so ours must never be put there.
    """
    uploaded = {item.path_in_repo: item.upload_info.sha256.hex() for item in additions}
    wrong = [name for name, (_, digest) in contents.files.items() if uploaded[name] != digest]
    if wrong:
        raise Refusal(
            f"{join_names(wrong)} changed between the check and the upload, so the model was not "
            "committed. Run `olmo-hybrid verify` on the export, then push it again."
        )


def _unless_repo_is_missing(request: Callable[[], T]) -> T | None:
    try:
        return interruptible(request)
    except RepositoryNotFoundError as error:
        # The library raises the same error for a 401, which is about the token.
        if error.response.status_code != 404:
            raise
        return None


def _outdated(files: Iterable[str], kept: Container[str]) -> list[str]:
    return sorted(name for name in files if belongs_to_model(name) and name not in kept)


def _holds(file: RepoFile | None, sha256: str, read: Callable[[], bytes]) -> bool:
    """The Hub gives the SHA-256 of a large file, and git's own id for a small one."""
    if file is None:
        return False
    if file.lfs:
        return file.lfs.sha256 == sha256
    data = read()
    return hashlib.sha256(data).hexdigest() == sha256 and file.blob_id == git_hash(data)
