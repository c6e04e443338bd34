"""A host's parallel-for whose caller only waits."""

from concurrent.futures import ThreadPoolExecutor

from inlay import _native as native


class JobSystem:
    def __init__(self, cleanup, threads=3):
        self.loops, self.before_a_loop = 0, lambda: None
        self._pool = cleanup.enter_context(ThreadPoolExecutor(threads))
        self._callback = native.inlay_parallel_for(self._run)
        config = native.make(native.inlay_runtime_config, parallel_for=self._callback, parallel_for_threads=threads)
        self.runtime = native.lib.inlay_runtime_create(config)
        cleanup.callback(native.lib.inlay_runtime_destroy, self.runtime)

    def _run(self, _user, count, task, data):
        self.loops += 1
        self.before_a_loop()
        list(self._pool.map(task, [data] * count, range(count)))
