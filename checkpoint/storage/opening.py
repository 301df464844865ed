"""Choose the kind of folder for a location."""

import os

from .folders import Folder, LocalFolder
from .places import Location, Place


def open_folder(location: Location) -> Folder:
    if not Place(location).is_url:
        return LocalFolder(location)

    # Local work does not pay for importing the object stores.
    from .remote import RemoteFolder

    return RemoteFolder(os.fspath(location))
