"""Puts in its own place the fullest build of the extension that this machine can load."""

import importlib.util
import sys
from pathlib import Path


def _load() -> None:
    obstacles: dict[str, str] = {}
    for build in ["cuda-mpi", "cuda", "mpi", "plain"]:
        path = Path(__file__).with_name(f"_core-{build}.so")
        spec = importlib.util.spec_from_file_location(__name__, path)
        assert spec and spec.loader
        try:
            module = importlib.util.module_from_spec(spec)
        except ImportError as error:
            obstacles[build] = str(error)
            continue
        spec.loader.exec_module(module)
        vars(module)["why_no_cuda"] = obstacles.get("cuda", "")
        sys.modules[__name__] = module
        return
    raise ImportError(obstacles["plain"])


_load()
