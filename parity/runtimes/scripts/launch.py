"""Run one runtime's script: `launch.py RUNTIME FOLDER`, with the request and the results there."""

import json
import os
import signal
import sys
import threading
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any


def end_with_parent() -> None:
    """Kill this process group once standard input closes, as it does however the parent ends."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def main(runtime: str, folder: Path) -> None:
    """Run the script, and keep its stage, the runtime's version and any error in status.json."""
    threading.Thread(target=end_with_parent, daemon=True).start()
    status: dict[str, Any] = {}

    def update_status(**fields: Any) -> None:
        status.update(fields)
        (folder / "status.json").write_text(json.dumps(status))

    try:
        update_status(stage="import")
        script = import_module(f"{runtime}_trace")
        update_status(stage="load", version=script.VERSION)
        script.run(json.loads((folder / "request.json").read_text()), folder, update_status)
        update_status(stage="done")
    except Exception as error:
        traceback.print_exc()
        update_status(error=f"{type(error).__name__}: {error}")
    sys.stderr.flush()
    # A runtime's own threads and workers may never end.
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
