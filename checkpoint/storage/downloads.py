"""Turn a folder or a Hub id into a local folder."""

import os
from functools import partial

from ..errors import Refusal, brief
from ..parallel import interruptible
from .folders import LocalFolder
from .hub_session import prepare_hub_client
from .places import Location, Place, local_path


def is_repo_id(name: str) -> bool:
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    # The library's pattern lets a final newline and other scripts through.
    return name.isascii() and name.isprintable()


def is_hub_id(location: Location) -> bool:
    """A name such as `org/model`, unless it starts with something that exists here."""
    return (
        isinstance(location, str)
        and not os.path.exists(os.path.expanduser(location.partition("/")[0] or "/"))
        and is_repo_id(location)
    )


def local_or_hub(
    location: Location, patterns: list[str], revision: str | None = None
) -> LocalFolder:
    """A Hub repo's files that match `patterns` are fetched into the Hugging Face cache."""
    if not is_hub_id(location):
        if revision is not None:
            raise Refusal(f"--revision is for Hub ids, not for {Place(location)}. Leave it out.")
        if not local_path(location).is_dir():
            raise Refusal(f"{Place(location)} is not a folder. Pass a folder or a Hub id.")
        return LocalFolder(location)

    from httpx import HTTPError
    from huggingface_hub import snapshot_download

    prepare_hub_client()
    download = partial(snapshot_download, str(location), revision=revision, allow_patterns=patterns)
    try:
        return LocalFolder(str(interruptible(download)))
    except (OSError, ValueError, HTTPError) as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        raise Refusal(
            f"'{brief(location)}' is not a folder here and could not be fetched from the Hub "
            f"({f'HTTP {status}' if status else type(error).__name__}). Check the name, the "
            "revision, your login and the network, or pass a local folder."
        ) from None
