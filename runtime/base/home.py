"""The folder in which cost models and compiled kernels outlast a process."""

import os
from pathlib import Path


def default_home() -> Path:
    if not (folder := os.environ.get("STARTILE_HOME")):
        import platformdirs

        folder = platformdirs.user_cache_dir("startile")
    return Path(os.path.expanduser(folder)).absolute()
