import atexit
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from . import _core
from ._arguments import to_name
from ._context import Communicator, Context
from ._core import Follower as CoreFollower
from ._errors import ArgumentError
from ._store import Store


@dataclass(frozen=True)
class ConnectionStatus:
    """A follower's link to its server."""

    connected: bool
    cause: str
    """Why it is not."""
    seconds_cut_off: float
    server_version: int
    """The server's number for the follower's version. They differ after the server's restart."""
    reconnections: int


class Follower(Store):
    """A read-only lazy store that follows a served one. `follow` makes it.

    It calls its server again whenever it is cut off, and what is resident stays readable meanwhile.
    Its version never goes backwards. No call on it is collective. Working copies that pull from it
    are made with its `context`. It follows until it and its snapshots have gone, or until `close`
    or the end of a `with` block.
    """

    _core: CoreFollower

    def __init__(self, context: Context, core: CoreFollower) -> None:
        self._adopt(context, core, lazy=True)

    @property
    def connected(self) -> bool:
        return self.connection().connected

    def connection(self) -> ConnectionStatus:
        now = self._core.connection()
        return ConnectionStatus(
            now.connected, now.cause, now.seconds_cut_off, now.server_version, now.reconnections
        )

    def close(self) -> None:
        """Leaves the server. Resident arrays stay readable."""
        self.context.close()

    def __enter__(self) -> "Follower":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "connected" if self.connected else "cut off"
        return f"<repliq.Follower of {self.name!r} at version {self.version}, {state}>"


class _FollowerContext(Context):
    """Takes the keywords of any context, but gets its core from a follower."""

    def __init__(self, start: Callable[[_core.Options], _core.Follower], **options: Any) -> None:
        self._make_follower = start
        super().__init__(**options)

    def _start(
        self,
        options: _core.Options,
        comm: Communicator | None,
        all_gather: Callable[[bytes], Iterable[bytes]] | None,
    ) -> None:
        if comm is not None or all_gather is not None:
            raise ArgumentError("a follower has no other ranks, and so no comm or all_gather")
        self._follower = self._make_follower(options)
        self._core = _core.Context(self._follower)
        _open_contexts.add(self)

    def _close(self, in_haste: bool) -> None:
        self._core.close(in_haste)


_open_contexts: weakref.WeakSet[Context] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for context in list(_open_contexts):
        context.close()


def follow(address: str, *, name: str = "", relay: bool = True, **options: Any) -> Follower:
    """Follows the store that is served at HOST:PORT, and returns with its newest version.

    It needs the server's token, and no MPI or launcher. It waits for a server that is not there
    yet. `name` is what the server's status calls it. With `relay=False` it passes nothing on to
    other followers, and opens no port. The other keywords are those of a `Context`, such as
    `token`, `devices` and `start_timeout`.
    """
    address, name = to_name(address, "an address"), to_name(name, "a follower's name")
    context = _FollowerContext(lambda core: _core.follow(address, core, name, relay), **options)
    # The context must not keep the store, and through it a version on the server.
    return Follower(context, vars(context).pop("_follower"))
