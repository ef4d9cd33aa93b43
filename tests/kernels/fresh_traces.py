"""Keep a test's programs apart from those of all other tests."""

import jax

_trace_tag = jax.make_user_context(None)  # part of the key of every `jit` cache


def isolate_traces():
    """A context in which `jit` reuses no trace from outside, and leaves none to be reused there.

    Use it around a patched constant or a compiler setting, which the caches do not see.
    """
    return _trace_tag(object())
