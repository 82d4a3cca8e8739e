"""When things go wrong in a run. The faults are few, so every run reaches a time without any."""

from random import Random

LATENCIES = (0, 0, 1 / 256, 1 / 64, 1 / 8)


class Faults:
    """`crash_at` replaces the random faults by one crash: boundary 2n is before commit n lands, 2n + 1 after."""

    def __init__(self, seed, crash_at=None):
        self._rng = rng = Random(f"faults {seed}")
        self._crash_at = crash_at
        self.is_instant = rng.random() < 0.3
        """Whether the store answers at once, as the memory store does."""
        self._odds = rng.choice((0.03, 0.1, 0.3))
        self._kinds = [kind for kind in ("crash", "freeze", "error") if rng.random() < 0.6]
        self._left = rng.randint(1, 6) if crash_at is None and self._kinds else 0
        self.commits = 0
        self.staged = []

    def stop(self):
        self._left, self._crash_at = 0, None

    def latency(self):
        return 0 if self.is_instant else LATENCIES[int(self._rng.random() * len(LATENCIES))]

    def at_commit(self):
        """Whether the fault comes before the commit lands, and which it is, if any."""
        self.commits += 1
        if self._crash_at is not None and self._crash_at // 2 == self.commits - 1:
            self.staged.append("crash")
            return self._crash_at % 2 == 0, "crash"
        kind = self._draw(self._odds, self._kinds)
        return kind in ("crash", "error") and self._rng.random() < 0.5, kind

    def fails_call(self):
        return "error" in self._kinds and self._draw(self._odds / 4, ["error"]) is not None

    def _draw(self, odds, kinds):
        if not self._left or self._rng.random() >= odds:
            return None
        self._left -= 1
        self.staged.append(self._rng.choice(kinds))
        return self.staged[-1]
