"""Finding the other ranks through PyTorch's store, under torchrun or in a process group."""

import importlib
import json
import os
import secrets
import sys
import time
from datetime import timedelta
from typing import Any

from . import _core
from ._errors import make_error


def is_launched_by_pytorch() -> bool:
    """Whether this process is one of several that know each other through PyTorch, and not MPI."""
    if _torchrun_serves_a_store():
        return int(os.environ["WORLD_SIZE"]) > 1
    # A torchrun that mpirun or srun started passes their variables on to its workers.
    by_mpi = "TORCHELASTIC_RUN_ID" not in os.environ and (
        ("PMIX_RANK" in os.environ or "PMI_RANK" in os.environ)
        and os.environ.get("OMPI_COMM_WORLD_SIZE") != "1"
    )
    return not by_mpi and process_group_size() > 1


def process_group_size() -> int:
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return int(group.get_world_size())
    return 1


def _torchrun_serves_a_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


class StoreAllGather:
    """An all-gather through PyTorch's store, which may still have the keys of an earlier attempt.

    Rank 0 announces a round under a random name, and publishes the answers to it once it has them
    all. The others answer whichever round they see, and trust only a result that has their answer.
    """

    def __init__(self, timeout: timedelta) -> None:
        dist: Any = importlib.import_module("torch.distributed")

        self._timeout = timeout
        self._start = time.monotonic()
        if _torchrun_serves_a_store():
            self._rank, self._ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            store = dist.TCPStore(*address, is_master=False, timeout=self._timeout)
        else:
            self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
            store = dist.distributed_c10d._get_default_store()
        self._store = dist.PrefixStore("repliq", store)

    def __call__(self, own: bytes) -> list[bytes]:
        return self._lead(own) if self._rank == 0 else self._follow(own)

    def _lead(self, own: bytes) -> list[bytes]:
        name = secrets.token_hex(8)
        self._store.set("round", name)
        keys = [f"{name}/{rank}" for rank in range(1, self._ranks)]
        while not self._store.check(keys):
            self._pause(name)
        parts = [own, *self._store.multi_get(keys)]
        self._store.set(f"{name}/all", json.dumps([part.hex() for part in parts]))
        return parts

    def _follow(self, own: bytes) -> list[bytes]:
        answered = None
        while True:
            # In this order, since rank 0 publishes one round's result before it starts the next.
            newest = self._read("round")
            result = answered and self._read(f"{answered}/all")
            parts = [bytes.fromhex(part) for part in json.loads(result or "[]")]
            if own in parts:
                return parts
            if newest == answered:
                self._pause(None if result else answered)
            else:
                self._store.set(f"{newest}/{self._rank}", own)
                answered = newest

    def _read(self, key: str) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None

    def _pause(self, open_round: str | None) -> None:
        waited = time.monotonic() - self._start
        limit = self._timeout.total_seconds()
        if waited < limit:
            time.sleep(min(0.002 + waited / 20, 0.2))
            return
        others = range(1, self._ranks) if open_round else []
        missing = [rank for rank in others if not self._store.check([f"{open_round}/{rank}"])]
        names = ("ranks " if len(missing) > 1 else "rank ") + ", ".join(map(str, missing or [0]))
        message = (
            f"the start-up timed out after {limit:g} s (REPLIQ_START_TIMEOUT) while rank "
            f"{self._rank} was waiting for {names}, which never made a context"
        )
        raise make_error("fatal", _core.ErrorCode.timeout, message, [])
