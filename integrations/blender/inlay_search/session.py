"""The search while the add-on is enabled. On the main thread, a timer feeds the workers and collects their results."""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import bpy

from . import libraries, preferences
from .contents import Contents
from .ranking import Ranker, Ranking
from .worker import Worker

# In seconds: the reading done in one turn of the timer, the time between turns, and the calm that follows an edit.
_READ_FOR = 0.005
_POLL_EVERY = 0.05
_SETTLE_FOR = 0.4


class Session:
    def __init__(self) -> None:
        self._ranker = Ranker()
        self._libraries = libraries.Libraries(bpy.app.binary_path)
        self._ranking_worker = Worker[Ranking]("inlay-search-model")
        self._library_worker = Worker[libraries.Listing]("inlay-search-libraries")
        self._listing = libraries.EMPTY
        self._scanned: tuple[list[Path], Path | None] | None = None
        self._shown: object = None
        self.clear()

    def clear(self) -> None:
        """Drops the results. A scan of the libraries goes on, since the next query will want it."""
        self._ranking_worker.cancel()
        self._query = ""
        self._contents = Contents()
        self._reading: Iterator[None] | None = None
        self._edited: float | None = None
        self._answered = True
        self.ranking = Ranking()
        self.error = ""

    def search(self) -> None:
        """Starts again from the search field and the preferences."""
        query = bpy.context.window_manager.inlay_query.strip()
        if not query:
            self.clear()
            return
        self._query, self._answered, self.error = query, False, ""
        self._read()
        scan = preferences.library_folders(), Path(bpy.data.filepath) if bpy.data.filepath else None
        if not self._library_worker.job or scan != self._scanned:
            self._library_worker.start(self._libraries.scan(*scan))
            self._scanned = scan
        _wake()

    def note_edit(self) -> None:
        # After an error, only the user asks for another try.
        if self._query and not self.error:
            self._edited = time.monotonic()
            _wake()

    @property
    def status(self) -> str:
        if self.error or not self._query:
            return ""
        if self.ranking.status:
            return self.ranking.status
        if not self._answered:
            return "Searching"
        return "Reading asset libraries" if self._library_worker.job else ""

    @property
    def problems(self) -> list[str]:
        return list(self._listing.problems) if self._query else []

    def step(self) -> float | None:
        """One turn of the timer. Returns the time until the next, if there is work left."""
        if self._edited is not None and time.monotonic() > self._edited + _SETTLE_FOR:
            self._read()
        self._collect_listing()
        self._go_on_reading()
        self._collect_ranking()
        self._redraw()
        if self._reading:
            return 0.0
        busy = self._ranking_worker.job or self._library_worker.job or self._edited is not None
        return _POLL_EVERY if busy else None

    def close(self) -> None:
        self._library_worker.cancel()
        self._ranking_worker.close()
        self._library_worker.close()
        self._ranker.close()

    def _read(self) -> None:
        self._ranking_worker.cancel()
        self._contents, self._edited = Contents(), None
        self._reading = self._contents.read()

    def _go_on_reading(self) -> None:
        if not self._reading:
            return
        deadline = time.perf_counter() + _READ_FOR
        for _ in self._reading:
            if time.perf_counter() > deadline:
                return
        self._reading = None
        self._rank()

    def _rank(self) -> None:
        settings = preferences.settings()
        if settings is None:
            self._fail("Choose a model folder in the add-on's preferences")
            return
        assets = itertools.chain(self._contents.assets, self._listing.assets)
        steps = self._ranker.rank(settings, self._query, self._contents.objects, assets, self._listing.catalogs)
        self._ranking_worker.start(steps)

    def _fail(self, error: str) -> None:
        self.ranking, self.error, self._edited = Ranking(), error, None

    def _collect_listing(self) -> None:
        job = self._library_worker.job
        if not job or not job.done:
            return
        self._library_worker.job = None
        before, self._listing = self._listing, job.latest or libraries.EMPTY._replace(problems=[job.error])
        if self._listing != before and self._query and not self._reading and not self.error:
            self._answered = False
            self._rank()

    def _collect_ranking(self) -> None:
        job = self._ranking_worker.job
        if not job:
            return
        if job.done:
            self._ranking_worker.job = None
        if job.error:
            self._fail(job.error)
        elif job.latest:
            self.ranking, self._answered = job.latest, True

    def _redraw(self) -> None:
        shown = self.ranking, self.status, self.error, self.problems
        if shown == self._shown:
            return
        self._shown = shown
        for window in bpy.context.window_manager.windows:
            for area in window.screen.areas:
                for region in area.regions:
                    if (area.type, region.type) == ("VIEW_3D", "UI"):
                        region.tag_redraw()


_session: Session | None = None


def begin() -> None:
    global _session
    _session = Session()


def current() -> Session:
    assert _session, "the add-on is disabled"
    return _session


def end() -> None:
    global _session
    if bpy.app.timers.is_registered(tick):
        bpy.app.timers.unregister(tick)
    current().close()
    _session = None


def tick() -> float | None:
    return current().step()


def _wake() -> None:
    if not bpy.app.timers.is_registered(tick):
        bpy.app.timers.register(tick, persistent=True)
