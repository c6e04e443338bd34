"""Objects whose locks a forked child must not inherit, since the threads that hold them stay behind."""

import os
import weakref


class ForkAware:
    def __init__(self) -> None:
        self._start_in_process()
        _alive.add(self)

    def _start_in_process(self) -> None:
        """Makes all that belongs to one process: at first, and again in each child."""
        raise NotImplementedError


_alive = weakref.WeakSet[ForkAware]()


def _restart_all() -> None:
    for instance in list(_alive):
        instance._start_in_process()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_all)
