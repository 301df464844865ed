"""Tell a native checkpoint from a Hugging Face model, for commands that take either."""

from contextlib import suppress

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats import dcp
from olmo_hybrid.checkpoint.formats.dcp_writer import WEIGHTS_FOLDER
from olmo_hybrid.checkpoint.native.saved import CONFIG
from olmo_hybrid.checkpoint.native.step import step_number
from olmo_hybrid.checkpoint.storage.documents import read_object
from olmo_hybrid.checkpoint.storage.downloads import is_hub_id
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.checkpoint.storage.opening import open_folder
from olmo_hybrid.convert.hf.files import ADAPTER


def is_native(location: Location, *, otherwise: bool) -> bool:
    """`otherwise` is for what is neither, so that the likelier reader says what is wrong."""
    if is_hub_id(location):
        # Such as run/step1000, mistyped.
        return otherwise and ("/" not in str(location) or step_number(str(location)) is not None)
    folder = open_folder(location)
    if (folder / WEIGHTS_FOLDER).has(dcp.INDEX) or folder.has(dcp.INDEX):
        return True
    if folder.has(ADAPTER):
        return False
    with suppress(Refusal):
        config = read_object(folder, CONFIG)
        if config.keys() & {"model_type", "model", "d_model"}:
            return "model_type" not in config
    return otherwise or folder.name.endswith(".pt")
