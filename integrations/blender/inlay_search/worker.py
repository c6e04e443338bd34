"""A thread for slow work. What runs on it must never touch bpy."""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Generic, TypeVar

News = TypeVar("News")
Steps = Generator[News | None, None, None]
"""Work that can be stopped wherever it yields. It yields None when it has nothing new to show."""


class Job(Generic[News]):
    """The worker writes and the main thread reads. Once `done` is true, nothing changes."""

    def __init__(self) -> None:
        self.latest: News | None = None
        self.error = ""
        self.done = False
        self._cancelled = False

    def cancel(self) -> None:
        self._cancelled = True

    def run(self, steps: Steps[News]) -> None:
        try:
            with closing(steps):
                while not self._cancelled:
                    if (news := next(steps)) is not None:
                        self.latest = news
        except StopIteration:
            pass
        except Exception as error:
            self.error = str(error) or type(error).__name__
        self.done = True


class Worker(Generic[News]):
    """Runs one job at a time. The thread starts with the first."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self.job: Job[News] | None = None

    def start(self, steps: Steps[News]) -> Job[News]:
        """Supersedes the job before."""
        self.cancel()
        self.job = Job()
        self._thread.submit(self.job.run, steps)
        return self.job

    def cancel(self) -> None:
        if self.job:
            self.job.cancel()
        self.job = None

    def close(self) -> None:
        """Waits for the step in progress, and joins the thread."""
        self.cancel()
        self._thread.shutdown()
