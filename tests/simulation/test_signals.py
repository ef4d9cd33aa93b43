"""Signals that arrive while another is deferred."""

import itertools
import signal

import pytest

from packlab_jax.simulation.checkpoint.signals import SignalDeferrer


@pytest.fixture
def default_handlers():
    original_interrupt_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    original_termination_handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGINT, original_interrupt_handler)
    signal.signal(signal.SIGTERM, original_termination_handler)


@pytest.mark.usefixtures("default_handlers")
@pytest.mark.parametrize("is_delivered_in_block", [False, True])
@pytest.mark.parametrize("numbers", list(itertools.permutations([signal.SIGINT, signal.SIGTERM])))
def test_defer_signals_exits_on_sigterm_beside_ctrl_c(numbers, is_delivered_in_block):
    deferrer = SignalDeferrer()
    with pytest.raises((KeyboardInterrupt, SystemExit)) as raised, deferrer.defer_signals():
        for number in numbers:
            signal.raise_signal(number)
        if is_delivered_in_block:
            deferrer.deliver_signal(deferrer.pending_signal)
    assert raised.type is SystemExit and raised.value.code == 143
    assert isinstance(raised.value.__context__, KeyboardInterrupt)


@pytest.mark.usefixtures("default_handlers")
def test_defer_signals_calls_each_handler_once():
    delivered = []
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda number, _frame: delivered.append(number))
    with SignalDeferrer().defer_signals():
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGTERM:
            signal.raise_signal(number)
        assert not delivered
    assert delivered == [signal.SIGINT, signal.SIGTERM]
