"""Write a branch on the Hub: one commit for each push, and a check of what arrived."""

import hashlib
from collections.abc import Callable, Container, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, get_token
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
from olmo_hybrid.hub.card_settings import CardSettings
from olmo_hybrid.hub.errors import VALIDATE_CARD_PATH
from olmo_hybrid.hub.repo import Repo, T
from olmo_hybrid.hub.run.branches import MAIN
from olmo_hybrid.parity.report.receipt import Receipt, parse_receipt

# hf_xet waits for the answer to its last request without any limit, so the whole upload has one.
UPLOAD_SECONDS = 300
_SLOWEST_BYTES_PER_SECOND = 100_000


def require_token() -> None:
    """Refuse unless the user is logged in to the Hub."""
    if not get_token():
        raise FatalError(
            "missing_token",
            "No Hugging Face token was found.",
            "Run `hf auth login`, or set HF_TOKEN.",
        )


def full_repo_id(repo_id: str) -> str:
    """Return the id with its namespace. A bare name belongs to the user who is logged in."""
    if "/" in repo_id:
        return repo_id
    return f"{Branch(repo_id, MAIN).user_name()}/{repo_id}"


def check_card(repo_id: str, settings: CardSettings) -> None:
    """Raise `FatalError` if the Hub rejects the metadata that the options give. Create nothing."""
    branch = Branch(repo_id, MAIN)
    card = Card(repo_id, MAIN, settings).without_model().encode()
    branch.retried(lambda: branch.validate_card(card))


class Contents(NamedTuple):
    """What a branch should hold after a push."""

    make_card: Callable[[bytes | None], bytes]
    """Takes the branch's present card, if it has one, and returns the new card."""
    documents: dict[str, bytes]
    """Small files that are uploaded from memory."""
    files: dict[str, tuple[Path, str]]
    """The model's files, each with its path and its SHA-256. Empty if only a card is pushed."""
    check_unchanged: Callable[[], object] = lambda: None
    """Called after the upload and before the commit. It raises if the local files have changed."""


class Published(NamedTuple):
    """The outcome of `Branch.publish`."""

    commit: str
    removed: list[str]
    changed: bool


class Branch(Repo):
    """A branch to write. Files are uploaded by path, so that both LFS and Xet can carry them."""

    is_writing = True

    def __init__(self, repo_id: str, name: str) -> None:
        super().__init__(repo_id)
        self.name = name

    @property
    def url(self) -> str:
        """The branch's page on the Hub."""
        return f"{self._api.endpoint}/{self.repo_id}/tree/{self.name}"

    def user_name(self) -> str:
        """Return the name of the user who is logged in."""
        user = self.retried(lambda: interruptible(self._api.whoami))
        return str(user["name"])

    def validate_card(self, card: bytes) -> None:
        """Have the Hub check a card's metadata. It makes one attempt."""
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
        # The Hub has a daily limit on requests to create a repo, even one that exists.
        if info is None:
            self.retried(lambda: self.validate_card(card))
            create = partial(self._api.create_repo, self.repo_id, private=not public, exist_ok=True)
            self.retried(lambda: interruptible(create))
            info = self.retried(lambda: interruptible(look_up))
        self.repo_id = info.id
        return not info.private

    def has_exactly(self, files: dict[str, str]) -> bool:
        """Ask the Hub whether the branch holds these files, given as name to SHA-256.

        It must hold no other model file. A card, a receipt or a user's own file may be there too.
        """
        head = self.retried(self._head)
        if head is None:
            return False
        present = self.retried(lambda: self.files(head))
        if not files.keys() <= present.keys() or _other_model_files(present, {*files, RECEIPT}):
            return False
        return all(self.sha256(head, present[name]) == digest for name, digest in files.items())

    def receipt(self) -> Receipt | None:
        """Return the parity receipt on the branch, or None without a repo, branch or receipt."""
        head = self.retried(self._head)
        if head is None:
            return None
        file = self.retried(lambda: self.files(head)).get(RECEIPT)
        if file is None:
            return None
        where = f"{RECEIPT} of {self.repo_id}@{self.name}"
        document = parse_object(self.read_small(head, file), where)
        try:
            return parse_receipt(document, where)
        except Refusal:
            # It still shows that the branch holds some model. An empty receipt matches no step.
            return Receipt(passed=False, files={})

    def files_to_remove(self, kept: Container[str]) -> list[str]:
        """Return the files that a push of the files `kept` would delete. It changes nothing."""
        head = self.retried(self._head)
        if head is None:
            return []
        return _other_model_files(self.retried(lambda: self.files(head)), kept)

    def other_branches(self) -> list[str]:
        """Return the repo's other branches that have had a push. It makes one attempt."""
        refs = interruptible(partial(self._api.list_repo_refs, self.repo_id))
        first_commit = self._first_commit()
        return [
            branch.name
            for branch in refs.branches
            if branch.name != self.name and branch.target_commit != first_commit
        ]

    def publish(self, contents: Contents) -> Published:
        """Commit the contents, delete what is left of any earlier model, and check the result."""
        documents = dict(contents.documents)
        # The head before each attempt. An attempt may make its commit and then lose the reply.
        heads = []

        def attempt() -> tuple[str, list[str]]:
            head = self._head()
            # Starting from main would serve its weights under this name until the commit is made.
            start = head or self._first_commit()
            present = self.files(start)
            present_card = self.read(start, CARD) if CARD in present else None
            documents[CARD] = contents.make_card(present_card)
            self.validate_card(documents[CARD])
            if head is None:
                head = self._create_branch(start)
                present = self.files(head)
            heads.append(head)

            additions = [CommitOperationAdd(name, data) for name, data in documents.items()]
            for name, (path, _) in contents.files.items():
                additions.append(CommitOperationAdd(name, path))
            self._upload(additions)
            contents.check_unchanged()
            _check_uploaded_hashes(additions, contents)

            removed = _replaced_files(present, contents)
            deletions = [CommitOperationDelete(name) for name in removed]
            message = f"Upload the {'model' if contents.files else 'card'} with olmo-hybrid"
            return self._commit([*additions, *deletions], message, head), removed

        commit, removed = self.retried(attempt)
        self._check_commit(commit, contents, documents)
        return Published(commit, removed, changed=commit != heads[0])

    def _check_commit(self, commit: str, contents: Contents, documents: dict[str, bytes]) -> None:
        """Refuse unless the commit holds the contents. `documents` includes the card."""
        remote = self.retried(lambda: self.files(commit))
        wrong = _replaced_files(remote, contents)
        for name, (path, digest) in contents.files.items():
            if not _is_same_file(remote.get(name), digest, path):
                wrong.append(name)
        for name, data in documents.items():
            if not _is_same_file(remote.get(name), hashlib.sha256(data).hexdigest(), data):
                wrong.append(name)
        if wrong:
            raise Refusal(
                "upload_mismatch",
                f"After the push, {join_names(wrong)} on {self.repo_id}@{self.name} differ from "
                "the local files.",
                "Run this push again, and do not use that branch until a push succeeds.",
            )

    def _upload(self, additions: list[CommitOperationAdd]) -> None:
        """Upload the large files. No branch shows them until a commit names them."""
        nbytes = sum(addition.upload_info.size for addition in additions)
        upload = partial(self._api.preupload_lfs_files, self.repo_id, additions, revision=self.name)
        try:
            # The library's upload threads cannot be interrupted, so they may be left running.
            interruptible(upload, UPLOAD_SECONDS + nbytes / _SLOWEST_BYTES_PER_SECOND)
        except (TimeoutError, KeyboardInterrupt, TaskStoppedError):
            abort_xet_session()
            raise
        except ConnectionError as error:
            # hf_xet drops the Hub's reason for a denial. Asking for its token again gives it.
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
            raise Refusal(
                "invalid_branch",
                f"'{self.name}' is a tag of {self.repo_id}.",
                "Choose a branch name.",
            )
        for branch in refs.branches:
            if branch.name == self.name:
                return branch.target_commit
        return None

    def _create_branch(self, first_commit: str) -> str:
        """Create the branch at the repo's first commit, and return its head."""
        inherited = _other_model_files(self.files(first_commit), kept=())
        interruptible(
            lambda: self._api.create_branch(self.repo_id, branch=self.name, revision=first_commit)
        )
        if not inherited:
            return first_commit
        # In a squashed or duplicated repo, even the first commit holds a model.
        deletions = [CommitOperationDelete(name) for name in inherited]
        return self._commit(deletions, "Start without a model", first_commit)

    def _first_commit(self) -> str:
        newest_first = interruptible(partial(self._api.list_repo_commits, self.repo_id))
        return newest_first[-1].commit_id

    def _commit(self, operations: Iterable[CommitOperation], message: str, parent: str) -> str:
        """Commit on top of `parent`, and return the id. It fails if the branch has moved on."""
        commit = interruptible(
            lambda: self._api.create_commit(
                self.repo_id,
                operations,
                commit_message=message,
                revision=self.name,
                parent_commit=parent,
            )
        )
        return commit.oid


def _check_uploaded_hashes(additions: list[CommitOperationAdd], contents: Contents) -> None:
    """Refuse to commit unless the bytes that were uploaded have the expected hashes.

    Xet's server believes whichever SHA-256 the client gives it. hf_xet computes one from the bytes
    that it sends, but only if `upload_info` has none, so ours must never be put there.
    """
    uploaded = {item.path_in_repo: item.upload_info.sha256.hex() for item in additions}
    wrong = [name for name, (_, digest) in contents.files.items() if uploaded[name] != digest]
    if wrong:
        raise Refusal(
            "source_changed",
            f"{join_names(wrong)} changed between the check and the upload, so the model was not "
            "committed.",
            "Run `olmo-hybrid verify` on the export, then push it again.",
        )


def _unless_repo_is_missing(request: Callable[[], T]) -> T | None:
    """Return the result of a request, or None if the repo does not exist."""
    try:
        return interruptible(request)
    except RepositoryNotFoundError as error:
        # The library raises the same error for a 401, which is about the token.
        if error.response.status_code != 404:
            raise
        return None


def _other_model_files(files: Iterable[str], kept: Container[str]) -> list[str]:
    """Return the files that would be loaded as part of a model, except those in `kept`."""
    return sorted(name for name in files if belongs_to_model(name) and name not in kept)


def _replaced_files(files: Iterable[str], contents: Contents) -> list[str]:
    """Return the files that must not stay beside the contents. A card alone replaces no model."""
    if not contents.files:
        return []
    return _other_model_files(files, kept={*contents.files, *contents.documents})


def _is_same_file(remote: RepoFile | None, sha256: str, local: Path | bytes) -> bool:
    """Compare a remote file with a local one, whose SHA-256 is given."""
    if remote is None:
        return False
    # The Hub gives the SHA-256 of a large file, and git's own id for a small one.
    if remote.lfs:
        return remote.lfs.sha256 == sha256
    data = local.read_bytes() if isinstance(local, Path) else local
    return hashlib.sha256(data).hexdigest() == sha256 and remote.blob_id == git_hash(data)
