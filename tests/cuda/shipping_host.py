"""Creates a Mamba-2 engine, and prints its log, any error, and how many of the host's files are left open.

Usage: shipping_host.py [SHIPPED_FOLDER [whole|short|failing]]

With the last, the folder is served through file callbacks, whose second read behaves so.
"""

import json
import sys
from contextlib import ExitStack
from pathlib import Path

from inlay import _native as native
from inlay._device import Device
from inlay._native import lib
from tests.packs import Pack

# After the open, read and close of one file, and the open of another.
SECOND_READ = 4


def main(folder=None, behaviour=None):
    lines, pack, fields = [], Pack(), {"shipped_kernels": folder}
    if behaviour:
        pack = Pack.of(Path(folder), "res://kernels/")
        pack.failing, pack.short = None if behaviour == "whole" else SECOND_READ, behaviour == "short"
        fields = pack.fields | {"shipped_kernels": "res://kernels"}
    log = native.inlay_log_callback(lambda _user, _level, message: lines.append(message.decode()))
    with ExitStack() as cleanup:
        runtime = lib.inlay_runtime_create(native.make(native.inlay_runtime_config, log=log, **fields))
        cleanup.callback(lib.inlay_runtime_destroy, runtime)
        config = native.make(native.ssd_config, device=native.DEVICES["cuda"], runtime=runtime, heads=2, max_tokens=40)
        size = lib.ssd_workspace_size(config)
        try:
            lib.ssd_destroy(lib.ssd_create(config, Device("cuda", cleanup).allocate(size), size))
        except native.InlayError as error:
            lines.append(f"{error.status.name}: {error}")
    print(json.dumps([lines, len(pack.open_files)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
