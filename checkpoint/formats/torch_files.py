"""Read a state dict that `torch.save` wrote, without torch and without running its pickle."""

from functools import partial

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.archives import Archive
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor, whole_tensor
from olmo_hybrid.checkpoint.storage.folders import Folder


def open_archive(folder: Folder, file: str) -> Archive:
    size = folder.size(file)
    if size is None:
        raise folder.missing(file)
    return Archive(partial(folder.read, file), 0, size, f"{folder}/{file}")


def read_torch_file(folder: Folder, file: str) -> dict[str, StoredTensor]:
    """Return the tensors of a file such as pytorch_model.bin, by their stored names."""
    archive = open_archive(folder, file)
    state = archive.contents
    if not isinstance(state, dict) or not all(isinstance(name, str) for name in state):
        raise Refusal(
            "damaged_checkpoint",
            f"{folder}/{file} holds no state dict. Save the model with save_pretrained.",
        )
    return {name: whole_tensor(name, archive.view(state[name]), folder, file) for name in state}
