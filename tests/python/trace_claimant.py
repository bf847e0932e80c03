"""A process that claims traces. It runs each line of its input, and prints the result as JSON."""

import json
import os
import select
import sys

import kiln
from kiln import _trace_store

held = None


def claim(key):
    global held
    held = _trace_store.claim(key).__enter__()
    return [None if held.trace is None else held.trace.decode(), held.origin, held.trouble]


def put(text, times=1):
    held.put(text.encode() * times)
    return held.trouble


def leave():
    held.__exit__(RuntimeError, RuntimeError(), None)


def fork():
    """One child uses the claim and exits. Another lives until its parent's output is closed."""
    if (child := os.fork()) == 0:
        put("the child's")
        leave()
        sys.exit()
    os.waitpid(child, 0)
    if os.fork() == 0:
        watch = select.poll()
        watch.register(sys.stdout, select.POLLERR)
        watch.poll(60_000)
        os._exit(0)


def compile_kernel(graph):
    return kiln.compile(graph).origin


if __name__ == "__main__":
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            result = globals()[name](*arguments)
        except KeyboardInterrupt:
            result = "interrupted"
        print(json.dumps(result), flush=True)
