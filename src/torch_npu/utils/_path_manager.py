"""Makes and removes the output folders of the vendor's tools and tests."""

import os
import shutil


class PathManager:
    """Both methods refuse a symbolic link, which may lead to somebody else's files."""

    @staticmethod
    def make_dir_safety(path: str) -> None:
        os.makedirs(_no_link(path), mode=0o750, exist_ok=True)

    @staticmethod
    def remove_path_safety(path: str) -> None:
        if os.path.exists(_no_link(path)):
            shutil.rmtree(path)


def _no_link(path: str) -> str:
    if os.path.islink(os.path.normpath(path)):
        raise RuntimeError(f"The folder {path} is a symbolic link.")
    return path
