"""Where attnpass keeps what it has built or measured on this machine."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("ATTNPASS_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "attnpass"
