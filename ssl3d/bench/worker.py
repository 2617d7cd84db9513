"""The process that `processes.py` starts. It reads its work from a folder, and leaves the answer there."""

import os
import pickle
import sys
from pathlib import Path

from ssl3d.core.errors import BadInput, Stopped, WorkFailed
from ssl3d.core.restarts import restartable


def main(folder: Path) -> None:
    try:
        with restartable():
            answer = pickle.loads((folder / "work").read_bytes())()
    except (Stopped, KeyboardInterrupt):
        sys.exit(1)
    except (BadInput, WorkFailed) as error:
        (folder / "failure").write_text(str(error))
        sys.exit(1)
    if os.environ.get("RANK", "0") == "0":
        (folder / "answer").write_bytes(pickle.dumps(answer))
    os._exit(0)  # gloo's threads can abort an orderly exit


if __name__ == "__main__":
    main(Path(sys.argv[1]))
