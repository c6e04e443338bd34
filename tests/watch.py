"""For a child process that makes many risky calls: the last line that it printed names the one that ended it."""

import json
import os
import signal
import sys


def announce(what, seconds=60):
    """SIGALRM ends the process unless another call follows in time."""
    signal.alarm(seconds)
    os.write(sys.stdout.fileno(), f"{what}\n".encode())


def finish(**results):
    print(json.dumps(results))


def results_in(output):
    return json.loads(output.splitlines()[-1])
