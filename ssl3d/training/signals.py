"""Preemption, the time limit and Ctrl-C all become one exception, raised where it is safe."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from ssl3d.core.errors import Stopped

# Ranks agree on the highest number, so a cancellation (TERM) outranks the time-limit warning (USR2).
SIGNALS = (signal.SIGINT, signal.SIGUSR2, signal.SIGTERM)


class Listener:
    def __init__(self, deferred: bool) -> None:
        self.deferred = deferred
        self.received = 0

    def __call__(self, number: int, _: FrameType | None) -> None:
        insisting = number == self.received == signal.SIGINT
        self.received = max(self.received, number)
        if insisting or not self.deferred:
            raise Stopped(number)


@contextmanager
def listening(*, deferred: bool) -> Iterator[Listener]:
    """Raise `Stopped` on a signal. A `deferred` listener only notes it, until Ctrl-C is pressed twice."""
    listener = Listener(deferred)
    audible = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, listener) for number in audible}
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, audible)  # A restart holds them back until now.
        yield listener
    except Exception as error:
        if listener.received:  # a peer that got the signal first has left a collective
            raise Stopped(listener.received) from error
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
            if isinstance(handler, Listener):  # work that finished despite a signal must not swallow it
                handler.received = max(handler.received, listener.received)
