from olmo_hybrid.checkpoint.storage.folders import open_folder  # TEMPORARY

__all__ = ["open_folder"]
