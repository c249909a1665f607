"""What ``check_block`` found."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Result:
    """One check's outcome, and what it ran on or why it did not pass."""

    status: Status
    detail: str


@dataclass(frozen=True, repr=False)
class Report:
    """The outcome of each check by name. It is true if some check passed and none failed."""

    results: dict[str, Result]

    @property
    def passed(self) -> list[str]:
        """The names of the checks that ran and held."""
        return self._with("passed")

    @property
    def failed(self) -> list[str]:
        """The names of the checks that did not hold."""
        return self._with("failed")

    @property
    def skipped(self) -> list[str]:
        """The names of the checks that could not be asked of the block, or were left out."""
        return self._with("skipped")

    @property
    def ok(self) -> bool:
        """Whether some check passed and none failed."""
        return bool(self.passed) and not self.failed

    def _with(self, status: Status) -> list[str]:
        return [name for name, result in self.results.items() if result.status == status]

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        width = max(map(len, self.results))
        rows = [f"{n:{width}}  {r.status:7}  {r.detail}" for n, r in self.results.items()]
        counts = (
            f"{len(self.passed)} passed, {len(self.failed)} failed, {len(self.skipped)} skipped"
        )
        return "\n".join([*rows, counts])
