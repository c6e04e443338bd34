"""A host whose files are in its memory, behind the runtime's callbacks. Needs no PyTorch."""

import ctypes
import itertools
import threading

from inlay import _native as native

FAILURE = 77
NAMES = ("open", "read", "write", "close")


class Pack:
    """`files` maps paths to bytes. The callback whose number is `failing` fails, and if `short`, by one byte."""

    def __init__(self, files=()):
        self.files, self.open_files, self.handles = dict(files), {}, itertools.count(1)
        self.calls, self.threads, self.failing, self.short = [], set(), None, False
        self.fields = {
            f"{name}_file": getattr(native, f"inlay_{name}_callback")(getattr(self, f"_{name}")) for name in NAMES
        }

    @classmethod
    def of(cls, folder, prefix):
        paths = filter(lambda path: path.is_file(), folder.rglob("*"))
        return cls({prefix + path.relative_to(folder).as_posix(): path.read_bytes() for path in paths})

    def runtime(self, cleanup, **fields):
        config = native.make(native.inlay_runtime_config, **self.fields | fields)
        runtime = native.lib.inlay_runtime_create(config)
        cleanup.callback(native.lib.inlay_runtime_destroy, runtime)
        return runtime

    def _fails(self, name, path):
        self.calls.append((name, path))
        self.threads.add(threading.get_ident())
        return len(self.calls) - 1 == self.failing

    def _open(self, _user, path, for_writing, file, size):
        path = path.decode()
        if self._fails("open", path):
            return FAILURE
        if not for_writing and path not in self.files:
            return native.INLAY_FILE_NOT_FOUND
        file[0] = handle = next(self.handles)
        self.open_files[handle] = path, bytearray() if for_writing else self.files[path]
        ctypes.c_uint64.from_address(size).value = len(self.open_files[handle][1])
        return 0

    def _read(self, _user, file, offset, target, size):
        path, content = self.open_files[file]
        if self._fails("read", path):
            return size - 1 if self.short else -FAILURE
        assert 0 < size <= 1 << 20 and offset + size <= len(content)
        ctypes.memmove(target, content[offset : offset + size], size)
        return size

    def _write(self, _user, file, offset, source, size):
        path, content = self.open_files[file]
        if self._fails("write", path):
            return size - 1 if self.short else -FAILURE
        assert 0 < size <= 1 << 20 and offset <= len(content)
        content[offset : offset + size] = ctypes.string_at(source, size)
        return size

    def _close(self, _user, file, commit):
        path, content = self.open_files.pop(file)
        if self._fails("commit" if commit else "close", path):
            return FAILURE
        if commit:
            self.files[path] = bytes(content)
        return 0
