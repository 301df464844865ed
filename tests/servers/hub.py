"""The part of the Hub's protocol that huggingface_hub uses to push and to download."""

import base64
import hashlib
import json
import math
import re
import time
import uuid
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

import yaml

from tests.servers.base import Server
from tests.servers.xet import XetStore

TOKEN = "hf_dummy_token_for_loopback"
USER = "tester"
# The real Hub knows about eighty.
LICENSES = (
    "apache-2.0",
    "mit",
    "cc-by-4.0",
    "cc-by-nc-4.0",
    "gemma",
    "llama3",
    "llama3.1",
    "other",
)


@dataclass(frozen=True)
class Lfs:
    oid: str
    size: int


@dataclass
class Commit:
    files: dict
    parent: "Commit | None" = None
    id: str = field(default_factory=lambda: hashlib.sha1(uuid.uuid4().bytes).hexdigest())

    def history(self):
        return [self, *(self.parent.history() if self.parent else [])]


@dataclass
class Repo:
    private: bool
    branches: dict = field(
        default_factory=lambda: {"main": Commit({".gitattributes": b"*.safetensors filter=lfs\n"})}
    )
    tags: dict = field(default_factory=dict)

    def resolve(self, revision):
        commits = {
            commit.id: commit for head in self.branches.values() for commit in head.history()
        }
        return (commits | self.tags | self.branches).get(revision)


class HttpError(Exception):
    pass


def _oid(content):
    if isinstance(content, Lfs):
        return content.oid
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def _card_errors(card):
    found = re.match(r"\s*---\r?\n(.*?)\r?\n---[ \t]*(\r?\n|$)", card, re.DOTALL)
    try:
        metadata = (found and yaml.load(found[1], yaml.BaseLoader)) or {}
    except yaml.YAMLError as error:
        return [f"Invalid YAML in README.md: {error}"]
    errors = []
    licenses = metadata.get("license", [])
    licenses = licenses if isinstance(licenses, list) else [licenses]
    if any(license not in LICENSES for license in licenses):
        errors.append(f'"license" must be one of [{", ".join(LICENSES)}]')
    return errors


class HubServer(Server):
    def __init__(self, store, bytes_per_second=math.inf):
        self.store, self.repos, self.bytes_per_second = store, {}, bytes_per_second
        self.xet = XetStore(store)
        super().__init__()

    def files(self, repo_id, revision="main"):
        files = self.repos[repo_id].resolve(revision).files
        return {name: self._content(content) for name, content in files.items()}

    def put(self, repo_id, files, branch="main"):
        """Commit as some other user would."""
        repo = self.repos.setdefault(repo_id, Repo(private=True))
        head = repo.branches[branch]
        repo.branches[branch] = Commit(head.files | files, head)

    def answer(self, request):
        path = urlsplit(request.path).path
        if found := re.fullmatch(r"/lfs/(\w+)", path):
            return self._store_lfs(request, found[1])
        if path.startswith("/cas/"):
            return self.xet.answer(request)
        body = request.body()
        request.signed_in = request.headers["Authorization"] == f"Bearer {TOKEN}"
        try:
            if request.command == "POST" and not request.signed_in:
                raise HttpError(401, "")
            with self.lock:
                result = self._route(request, path, body)
        except HttpError as error:
            status, code = error.args
            result = status, json.dumps({"error": code or "no"}).encode(), {"X-Error-Code": code}
        if request.fault == "lose reply":
            result = 502, b""
        request.reply(
            *(result if isinstance(result, tuple) else (200, json.dumps(result).encode()))
        )

    def _route(self, request, path, body):
        if path == "/api/validate-yaml":
            errors = [{"message": message} for message in _card_errors(json.loads(body)["content"])]
            answer = json.dumps({"errors": errors, "warnings": []}).encode()
            return 400 if errors else 200, answer, {"Content-Type": "application/json"}
        if path == "/api/whoami-v2":
            if not request.signed_in:
                raise HttpError(401, "")
            return {"type": "user", "name": USER}
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        found = (
            re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/([\w-]+)(?:/([^/]+)(?:/(.*))?)?)?", path)
            or re.fullmatch(r"/([^/]+/[^/]+)\.git/info/(lfs)/objects/batch()()", path)
            or re.fullmatch(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)", path)
        )
        repo = found and self.repos.get(found[1])
        if not repo or (repo.private and not request.signed_in):
            raise HttpError(404, "RepoNotFound")
        action, revision, name = (
            found[2] or "revision",
            unquote(found[3] or "main"),
            unquote(found[4] or ""),
        )
        if action == "xet-write-token":
            return {"casUrl": f"{self.url}/cas", "exp": 1 << 33, "accessToken": "xet-dummy"}
        if action == "branch":
            if revision in repo.branches:
                raise HttpError(409, "")
            repo.branches[revision] = repo.resolve(json.loads(body).get("startingPoint", "main"))
            return {}
        if (commit := repo.resolve(revision)) is None:
            raise HttpError(404, "RevisionNotFound")
        if action == "commit":
            lines = [json.loads(line) for line in body.splitlines()]
            new = repo.branches[revision] = self._commit(
                commit, lines, corrupt=request.fault == "corrupt"
            )
            return {"commitUrl": f"{self.url}/{found[1]}/commit/{new.id}", "commitOid": new.id}
        if action == "resolve":
            if name not in commit.files:
                raise HttpError(404, "EntryNotFound")
            headers = {"X-Repo-Commit": commit.id, "ETag": f'"{_oid(commit.files[name])}"'}
            return 200, self._content(commit.files[name]), headers
        if action == "tree" and name:
            raise HttpError(404, "EntryNotFound")
        return getattr(self, f"_{action}")(found[1], repo, commit, json.loads(body or "{}"))

    def _create(self, asked):
        repo_id = f"{asked['organization'] or USER}/{asked['name']}"
        status = 409 if repo_id in self.repos else 200
        self.repos.setdefault(repo_id, Repo(private=asked.get("visibility") == "private"))
        return status, json.dumps({"url": f"{self.url}/{repo_id}"}).encode()

    def _revision(self, repo_id, repo, commit, asked):
        siblings = [{"rfilename": name} for name in commit.files]
        return {"id": repo_id, "private": repo.private, "sha": commit.id, "siblings": siblings}

    def _refs(self, repo_id, repo, commit, asked):
        return {
            kind: [
                {"name": name, "ref": f"refs/{name}", "targetCommit": head.id}
                for name, head in refs.items()
            ]
            for kind, refs in (("branches", repo.branches), ("tags", repo.tags), ("converts", {}))
        }

    def _commits(self, repo_id, repo, commit, asked):
        details = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "title": "", "message": ""}
        return [{"id": earlier.id, **details} for earlier in commit.history()]

    def _tree(self, repo_id, repo, commit, asked):
        return [
            {"type": "file", "path": name, "oid": _oid(content)[:40]}
            | (
                {
                    "size": content.size,
                    "lfs": {"oid": content.oid, "size": content.size, "pointerSize": 130},
                }
                if isinstance(content, Lfs)
                else {"size": len(content)}
            )
            for name, content in commit.files.items()
        ]

    def _preupload(self, repo_id, repo, commit, asked):
        return {
            "files": [
                {
                    "path": (name := file["path"]),
                    "uploadMode": "lfs" if name.endswith(".safetensors") else "regular",
                    "shouldIgnore": False,
                    "oid": _oid(commit.files[name]) if name in commit.files else None,
                }
                for file in asked["files"]
            ]
        }

    def _lfs(self, repo_id, repo, commit, asked):
        for item in asked["objects"]:
            if not (self.store / item["oid"]).exists():
                item["actions"] = {
                    "upload": {"href": f"{self.url}/lfs/{item['oid']}?Signature=secret"}
                }
        return {"transfer": "basic", "objects": asked["objects"]}

    def _store_lfs(self, request, oid):
        left, digest = int(request.headers["Content-Length"]), hashlib.sha256()
        partial, due = self.store / uuid.uuid4().hex, time.monotonic()
        with open(partial, "wb") as stream:
            while left and (block := request.rfile.read(min(left, 1 << 20))):
                digest.update(block)
                left -= stream.write(block)
                due += len(block) / self.bytes_per_second
                time.sleep(max(0, due - time.monotonic()))
        partial.rename(self.store / digest.hexdigest())
        request.reply(200 if digest.hexdigest() == oid else 400)

    def _commit(self, head, lines, corrupt):
        files = dict(head.files)
        for line in lines:
            key, value = line["key"], line["value"]
            if key == "header" and value.get("parentCommit", head.id) != head.id:
                raise HttpError(412, "")
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                if not (self.store / value["oid"]).exists():
                    raise HttpError(400, "")
                files[value["path"]] = Lfs("0" * 64 if corrupt else value["oid"], value["size"])
            elif key == "deletedFile" and files.pop(value["path"], None) is None:
                raise HttpError(404, "EntryNotFound")
        return Commit(files, head)

    def _content(self, content):
        return (self.store / content.oid).read_bytes() if isinstance(content, Lfs) else content


def client_environment(url, home):
    """Dummy credentials, and no way to reach any other Hub."""
    return {
        "HF_ENDPOINT": url,
        "HF_TOKEN": TOKEN,
        "HF_HOME": str(home),
        "HF_HUB_DISABLE_XET": "1",
        "HF_XET_XORB_COMPRESSION_POLICY": "none",
        "HF_XET_CLIENT_RETRY_BASE_DELAY": "1ms",
        "HF_XET_TELEMETRY_ENABLED": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
