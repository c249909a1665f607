"""The exceptions that end a run on all ranks."""


class Stopped(Exception):
    """All ranks have agreed to end the run here, for the given reason and exit ``status``."""

    def __init__(self, reason: str, status: int = 1) -> None:
        super().__init__(reason)
        self.status = status


class RankLost(RuntimeError):
    """Another rank has died or does not answer, so this one cannot go on."""
