"""Points the toolkit's variables at our stand-in for it, which `toolkit/README` describes."""

import os
from pathlib import Path

FOLDER = Path(__file__).with_name("toolkit")
# Where programs look when ASCEND_HOME_PATH is not set.
REAL_FOLDERS = (Path("/usr/local/Ascend/cann"), Path("/usr/local/Ascend/ascend-toolkit/latest"))


def set_variables() -> None:
    """Do what `toolkit/set_env.sh` does, unless the user has a toolkit."""
    real = (path for path in REAL_FOLDERS if os.path.exists(path) and not path.samefile(FOLDER))
    if os.environ.get("ASCEND_HOME_PATH") or any(real):
        return
    os.environ["ASCEND_HOME_PATH"] = str(FOLDER)
    os.environ.setdefault("ASCEND_TOOLKIT_HOME", str(FOLDER))
    os.environ.setdefault("ASCEND_OPP_PATH", str(FOLDER / "opp"))
