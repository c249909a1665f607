"""The exception that ends a run on all ranks at once."""


class Stopped(Exception):
    """All ranks have agreed to end the run here, for the given reason and exit ``status``."""

    def __init__(self, reason: str, status: int = 1) -> None:
        super().__init__(reason)
        self.status = status
