"""Letting Ctrl-C stop a long call into the library. Python would otherwise see it only when the call has returned."""

import contextlib
import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

# Less loads within a tenth of a second.
_QUICK_LOAD_BYTES = 32 << 20
# On Windows, Ctrl-C does not end a wait.
_POLL_SECONDS = 0.02


class Cancel:
    """A flag for a `cancel` field, which must last as long as the library may read it."""

    def __init__(self) -> None:
        self._flag = ctypes.c_int32()
        self.address = ctypes.addressof(self._flag)

    def run(self, call: Callable[[], object], is_long: bool) -> None:
        """Makes a long call on another thread, and sets the flag if this one is interrupted."""
        # Ctrl-C reaches only the main thread.
        if not is_long or threading.current_thread() is not threading.main_thread():
            call()
            return
        with ThreadPoolExecutor(1) as worker:
            outcome = None
            try:
                outcome = worker.submit(call)
                while not outcome.done():
                    wait([outcome], _POLL_SECONDS)
            except BaseException:
                self._flag.value = 1
                # A second Ctrl-C must not free the memory that the call is still writing.
                while outcome and not outcome.done():
                    with contextlib.suppress(KeyboardInterrupt):
                        wait([outcome])
                raise
        outcome.result()

    def load(self, function: Callable[..., int], model: int, weights: int, size: int, stream: int | None) -> None:
        """Makes the `*_model_load` call of a model that was opened with this flag."""
        self.run(lambda: function(model, weights, size, stream), size > _QUICK_LOAD_BYTES)
