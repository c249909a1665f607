"""The exceptions that end a run on all ranks."""


class Stop(BaseException):
    """All ranks have agreed to end the run here, for the given reason and exit ``status``."""

    def __init__(self, reason: str, status: int = 1) -> None:
        super().__init__(reason)
        self.status = status


class Stopped(Stop, Exception):
    """By a failure, such as a loss that is not finite."""


class Terminated(Stop, SystemExit):
    """By a signal. A program's ``except Exception`` must not carry on after that."""

    def __init__(self, reason: str, status: int) -> None:
        super().__init__(reason, status)
        self.code = status


class Interrupted(Stop, KeyboardInterrupt):
    """By Ctrl-C. Inside Lightning it travels as ``Terminated``, or the process would exit."""


class RankLost(RuntimeError):
    """Another rank has died or does not answer, so this one cannot go on."""
