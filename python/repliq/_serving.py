"""What a server reports of its store and its followers."""

import json
from dataclasses import dataclass, field

from . import _core
from ._arguments import to_duration


@dataclass(frozen=True)
class FollowerStatus:
    """One follower, as its server knows it. docs/following.md explains the fields."""

    id: int
    name: str
    version: int
    lag: int
    fetched_version: int
    pins: int
    bytes_from_server: int
    bytes_received: int
    bytes_relayed: int
    seconds_silent: float


@dataclass(frozen=True)
class ServerStatus:
    store: str
    address: str
    fault: str
    version: int
    arrays: int
    bytes: int
    pinned_bytes: int
    bytes_sent: int
    evictions: int
    followers: tuple[FollowerStatus, ...]
    prometheus: str = field(repr=False)
    """The same figures in Prometheus's text format."""


def server_status(core: _core.ServerStatus) -> ServerStatus:
    fields = json.loads(core.json())
    followers = tuple(FollowerStatus(**each) for each in fields.pop("followers"))
    return ServerStatus(**fields, followers=followers, prometheus=core.prometheus())


def ask_status(address: str, *, token: str | None = None, timeout: float = 10) -> ServerStatus:
    """Asks the server at HOST:PORT. Needs its token, and no context."""
    return server_status(_core.ask_status(address, token, to_duration(timeout)))
