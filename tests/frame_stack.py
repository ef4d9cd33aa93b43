"""Avoids a system call on many of the function calls that JAX makes while it traces.

CPython keeps frames in chunks of 16 KiB. It maps a chunk when a call needs one, and unmaps it when
that call returns, so a loop at the end of a chunk pays for both, and a page fault, on every call.
"""

_FRAME_WORDS = 2**17 + 1  # CPython rounds up to a power of two, which leaves 1 MiB for the callees


def call_in_large_chunk(function, *arguments):
    return function(*arguments)


call_in_large_chunk.__code__ = call_in_large_chunk.__code__.replace(co_stacksize=_FRAME_WORDS)
