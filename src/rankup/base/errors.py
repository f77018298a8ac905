"""The errors that rankup raises on purpose. Each says what is wrong, where, and what to do."""

from __future__ import annotations

from dataclasses import dataclass

from rankup.base.secrets import mask_message

FieldPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Problem:
    """One mistake, warning or note.

    Code that has no file at hand gives `path`, the job field at fault; `Job.locate` turns it into a position.
    `code` names the kind of problem where a program may want to act on it. It stays when the wording changes.
    A secret in what the message or the hint quotes is masked.
    """

    message: str
    hint: str = ""
    path: FieldPath = ()
    file: str | None = None
    line: int | None = None
    column: int | None = None
    severity: str = "error"
    code: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", mask_message(self.message))
        object.__setattr__(self, "hint", mask_message(self.hint))

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line, self.column) if part is not None)
        text = f"{self.severity}: {self.message}"
        if place:
            text = f"{place}: {text}"
        if self.hint:
            text += f"\n  hint: {self.hint}"
        return text


class RankupError(Exception):
    """The base of every error meant for the user. `exit_code` is what the command exits with."""

    exit_code = 1

    def __init__(self, message: str, hint: str = "") -> None:
        problem = Problem(message, hint)
        super().__init__(problem.message)
        self.message = problem.message
        self.hint = problem.hint
        self.problems: tuple[Problem, ...] = (problem,)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class InputError(RankupError):
    """A file, flag or argument cannot be used. `problems` holds every mistake found."""

    exit_code = 2

    def __init__(
        self,
        message: str,
        hint: str = "",
        *,
        path: FieldPath = (),
        file: str | None = None,
        line: int | None = None,
        column: int | None = None,
        code: str = "",
    ) -> None:
        super().__init__(message, hint)
        self.problems = (Problem(message, hint, path, file, line, column, code=code),)

    @classmethod
    def of(cls, problems: list[Problem] | tuple[Problem, ...]) -> InputError:
        """One error for several mistakes."""
        error = cls(problems[0].message, problems[0].hint)
        error.problems = tuple(problems)
        return error


class SpecError(InputError):
    """A job is wrong, or asks for what cannot work. `path` names the field."""


class ClusterError(RankupError):
    """The cluster could not be reached, or refused."""

    exit_code = 3
