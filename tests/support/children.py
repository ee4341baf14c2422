"""Runs code in a child process."""

import functools

from tests.support.helpers import run_python


def passes(code, **environment):
    done = run_python(code, **environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


in_small_buffers = functools.partial(passes, TORCHWICK_BUFFER_LIMIT=str(2**20), TORCHWICK_STRICT="1")
