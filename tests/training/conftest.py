import signal

import pytest

from ssl3d.training.engine import Engine


@pytest.fixture
def stop_at(monkeypatch):
    """Make this process get a real signal during a step."""

    def arrange(wanted, number=signal.SIGTERM):
        real_step = Engine.step

        def step(self, step, batches):
            if step + 1 == wanted:
                monkeypatch.setattr(Engine, "step", real_step)
                signal.raise_signal(number)
            return real_step(self, step, batches)

        monkeypatch.setattr(Engine, "step", step)

    return arrange
