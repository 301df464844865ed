"""Choose between a local folder and a remote one."""

import os

from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation


def open_folder(location: Location) -> Folder:
    """Return the local or remote folder at a path or a URL."""
    if not ParsedLocation(location).is_url:
        return LocalFolder(location)

    # This import is slow, and local work does not need it.
    from olmo_hybrid.checkpoint.storage.remote import RemoteFolder

    return RemoteFolder(os.fspath(location))
