import shutil
from contextlib import chdir
from pathlib import Path

import pytest

from tests.cli.commands import PHOTOS, run, write_photos


@pytest.fixture(scope="session")
def _photo_project(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("photo_project")):
        write_photos()
        run(f"fit {PHOTOS}")
        return Path.cwd()


@pytest.fixture
def photo_run(_photo_project, tmp_path):
    """Copy `photos/` and a run that was trained on it into the test's folder."""
    shutil.copytree(_photo_project, tmp_path, dirs_exist_ok=True)
    return Path("runs/quickstart-image-folder/version_0")
