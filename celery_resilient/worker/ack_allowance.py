"""How many wake-ups and stored messages a worker may ack: one for each job that it has had room for."""

_MOST_SPARE = 256
_MOST_SAVED = 512


class AckAllowance:
    """The fetcher grants and the consumer spends.

    Each has a running total of its own, so no lock is needed.
    """

    def __init__(self) -> None:
        self._granted = self._spent = 0
        self._spare = 1
        self._was_woken = False

    @property
    def left(self) -> int:
        return max(self._granted - self._spent, 0)

    def spend(self, count: int) -> None:
        self._spent += count

    def note_wake_up(self) -> None:
        self._was_woken = True

    def grant_for_claims(self, claimed: int) -> None:
        self._granted = min(self._granted + claimed, self._spent + _MOST_SAVED)

    def grant_when_idle(self, room: int, claimed: int) -> None:
        """Grant for a worker that has room and nothing more to claim.

        Wake-ups that lead to no job are left over, and each round that finds that lets twice as many go.
        """
        self._spare = 1 if claimed else min(self._spare * (2 if self._was_woken else 1), _MOST_SPARE)
        self._granted, self._was_woken = self._spent + max(room, self._spare), False
