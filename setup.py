"""Copies the shipped top-level folders into the wheel. All else is in pyproject.toml."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithShippedFolders(build_py):
    def run(self) -> None:
        super().run()
        for folder in ("configs", "slurm", "sweeps"):
            self.copy_tree(folder, str(Path(self.build_lib, "reggaze", "shipped", folder)))


setup(cmdclass={"build_py": BuildWithShippedFolders})
