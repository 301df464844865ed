"""Choose the kind of folder for a location."""

import os

from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation


def open_folder(location: Location) -> Folder:
    if not ParsedLocation(location).is_url:
        return LocalFolder(location)

    # Local work does not pay for importing the object stores.
    from olmo_hybrid.checkpoint.storage.remote import RemoteFolder

    return RemoteFolder(os.fspath(location))
