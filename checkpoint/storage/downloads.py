"""Turn a folder, a Hub id or an hf:// URL into a local folder."""

import glob
import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.parallel import interruptible
from olmo_hybrid.checkpoint.storage.folders import LocalFolder, check_relative
from olmo_hybrid.checkpoint.storage.hub_session import prepare_hub_client
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation, local_path


def is_repo_id(name: str) -> bool:
    """Return whether a name is a valid Hub repo id."""
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    # The library's pattern also accepts a final newline and non-ASCII letters.
    return name.isascii() and name.isprintable()


def is_hub_id(location: Location) -> bool:
    """Return whether a location is a name such as `org/model` rather than a local path."""
    if not isinstance(location, str):
        return False
    first_part = location.partition("/")[0] or "/"
    return not os.path.exists(os.path.expanduser(first_part)) and is_repo_id(location)


@dataclass(frozen=True)
class HubFolder:
    """The root of a model repo on the Hub, or a folder in it."""

    repo: str
    revision: str | None = None
    subfolder: str = ""

    def download(self, patterns: list[str]) -> "Snapshot":
        """Fetch the files that match `patterns` into the Hugging Face cache."""
        from httpx import HTTPError
        from huggingface_hub import snapshot_download

        if self.subfolder:
            check_relative(self.subfolder, f"The path in {shorten(self.repo)}")
            patterns = [f"{glob.escape(self.subfolder)}/{pattern}" for pattern in patterns]
        prepare_hub_client()
        fetch = partial(
            snapshot_download, self.repo, revision=self.revision, allow_patterns=patterns
        )
        try:
            root = Path(str(interruptible(fetch)))
        except (OSError, ValueError, HTTPError) as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            reason = f"HTTP {status}" if status else type(error).__name__
            raise Refusal(
                "download_failed",
                f"'{shorten(self.repo)}' is not a folder here and could not be fetched from the "
                f"Hub ({reason}).",
                "Check the name, the revision, your login and the network, or pass a local folder.",
            ) from None
        # The cache names a snapshot after its commit.
        return Snapshot(root / self.subfolder, replace(self, revision=root.name))


class Snapshot(LocalFolder):
    """A downloaded folder. `source` has its commit, so that later downloads use the same one."""

    def __init__(self, path: Path, source: HubFolder) -> None:
        super().__init__(path)
        self.source = source


def local_or_hub(
    location: Location, patterns: list[str], revision: str | None = None
) -> LocalFolder:
    """Return a local folder. Download it into the Hugging Face cache if it is on the Hub.

    Args:
        location: A local folder, a Hub id or an `hf://` URL.
        patterns: Glob patterns of the files to download.
        revision: The branch, tag or commit of a Hub repo.
    """
    if is_hub_id(location):
        return HubFolder(str(location), revision).download(patterns)
    if isinstance(location, str) and location.startswith("hf://"):
        return _parse_url(location, revision).download(patterns)
    if revision is not None:
        raise Refusal(
            "conflicting_options",
            f"--revision is for Hub ids, not for {ParsedLocation(location)}.",
            "Leave it out.",
        )
    if not local_path(location).is_dir():
        raise Refusal(
            "not_found",
            f"{ParsedLocation(location)} is not a folder.",
            "Pass a folder or a Hub id.",
        )
    return LocalFolder(location)


def _parse_url(url: str, revision: str | None) -> HubFolder:
    from huggingface_hub.utils import parse_hf_uri

    try:
        uri = parse_hf_uri(url.rstrip("/"))
    except ValueError:
        uri = None
    if uri is None or uri.type != "model":
        raise Refusal(
            "invalid_location",
            f"{ParsedLocation(url)} is not in a model repo.",
            "Write hf://OWNER/REPO[@REVISION][/FOLDER], or download the model and pass its folder.",
        )
    if uri.revision and revision:
        raise Refusal(
            "conflicting_options",
            f"{ParsedLocation(url)} already names a revision.",
            "Leave out --revision.",
        )
    return HubFolder(uri.id, uri.revision or revision, uri.path_in_repo)
