from collections.abc import Mapping
from typing import TYPE_CHECKING

from . import _core
from ._arguments import StreamLike, stream_on, to_name
from ._array import ArrayLike, borrow_all
from ._context import Context
from ._errors import ArgumentError

if TYPE_CHECKING:
    from ._working_copy import WorkingCopy


class Transaction:
    """Changes that become one version, in the order given. None of its calls is collective.

    A `with` block commits it at its end, or discards it after an exception.
    """

    def __init__(self, context: Context, core: _core.Transaction, stream: StreamLike) -> None:
        self._context = context._core
        self._open: _core.Transaction | None = core
        self._stream = stream
        self.version: int | None = None
        """The new version, once it is committed."""

    @property
    def _core(self) -> _core.Transaction:
        if self._open is None:
            raise ArgumentError("the transaction is over; begin another")
        return self._open

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        """Copies the values in."""
        self.update({name: value})

    def __delitem__(self, name: str) -> None:
        self._core.erase(to_name(name))

    def update(self, arrays: "Mapping[str, ArrayLike] | WorkingCopy") -> None:
        """Sets each. A working copy's tied names share one copy."""
        from ._working_copy import WorkingCopy

        if isinstance(arrays, WorkingCopy):
            arrays._write_to(self._core, self._stream)
            return
        orders = {}
        for array in borrow_all(self._context, arrays, self._stream):
            device = array.value.device
            order = stream_on(device, self._stream)
            self._core.set(array.name, array.value, order)
            if device.kind == "cuda":
                orders[device] = order
        # Without a stream we cannot know where the caller's next write to them will be queued.
        for device, order in orders.items() if self._stream is None else ():
            self._context.mark(device, order).wait()

    def rename(self, old: str, new: str) -> None:
        self._core.rename(to_name(old), to_name(new))

    def set_metadata(self, key: str, value: str) -> None:
        self._core.set_metadata(key, value)

    def commit(self) -> int:
        """Applies every change or none. If it raises, the transaction is still open."""
        self.version = self._core.commit()
        self._open = None
        return self.version

    def __enter__(self) -> "Transaction":
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        try:
            if kind is None and self._open is not None:
                self.commit()
        finally:
            self._open = None
