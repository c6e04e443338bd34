"""The base of every class that holds handles of the library."""

import threading
import weakref
from contextlib import ExitStack
from typing import TypeVar

from ._forks import ForkAware

Self = TypeVar("Self", bound="Owner")


class Owner(ForkAware):
    """Frees what it holds in `close`, at the end of a `with` block, or when it is collected.

    Subclasses put their handles on `_cleanup`, and hold `_lock` in each call that uses them.
    """

    def __init__(self) -> None:
        super().__init__()
        self._cleanup = ExitStack()
        self._finalizer = weakref.finalize(self, self._cleanup.close)
        # At exit, a daemon thread may still be at work, and the process is about to give everything back anyway.
        self._finalizer.atexit = False  # type: ignore[misc]  # a property, which the stubs take for a slot

    def _start_in_process(self) -> None:
        self._lock = threading.RLock()

    def close(self) -> None:
        """Frees the memory and the threads, once no call uses them. No graph of its calls may be replayed after."""
        with self._lock:
            self._finalizer()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError(
            f"{type(self).__name__} objects cannot be copied or pickled; create another from the checkpoint or the "
            "saved file"
        )

    def __setattr__(self, name: str, value: object) -> None:
        """An attribute that nothing reads would look like a setting that took effect."""
        kind = type(self)
        is_users_subclass = not kind.__module__.startswith(f"{__package__}.")
        if not (name.startswith("_") or is_users_subclass or isinstance(getattr(kind, name, None), property)):
            raise AttributeError(f"{kind.__name__} has no setting {name}; give options to the constructor or the call")
        super().__setattr__(name, value)
