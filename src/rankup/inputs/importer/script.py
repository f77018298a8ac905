"""The shell around a launcher: which statements become `setup`, and which only wired the nodes together.

Waiting for peers, starting sshd, writing a hostfile and working out the master's address are rankup's
work, and would fail or hang under it. Everything else that ran before the launcher is kept word for word.
"""

from __future__ import annotations

import re
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import cached_property

from rankup.base import shell
from rankup.base.shell import links, statements
from rankup.inputs.importer import environment
from rankup.inputs.importer.draft import ManifestDraft, listing, names_in
from rankup.inputs.workload import Command, Launch, Value, Word

_MPI_WIRING = re.compile(
    r"(?<![\w/-])ssh(?![\w:/])|\bsshd(_config)?\b|ssh-keygen|hostfile|/etc/(mpi|volcano|environment)\b"
    r"|\.ssh\b|\bid_rsa\b|\bMPI_HOST\b|\bVC_\w+_HOSTS\b"
)
_WAITING = re.compile(r"\betcd\b|\b(nslookup|getent +a?hosts|nc +-\w*z|ping)\b[^\n]{0,300}(MASTER|master|-0\b)")
_IDLE = re.compile(
    r"sleep\b[^;&|]*|tail -f /dev/null|wait|true|exit( 0| \$\?)?|set( +[-+][euxvE]*(o +\w+)?)+|trap ['\"]exit.*"
)
_ON_FIRST_NODE = re.compile(
    r"if\s[^\n;]{0,80}(RANK|INDEX)[^\n;]{0,80}(-eq|==?)\s*[\"']?0[\"']?\s*\]\]?[^\S\n]*[;\n]\s*then\b"
)
_ASSIGNS = re.compile(r"(?:^|[\s;&(])(\w+)\+?=|\$\{(\w+):=|\bfor +(\w+) +in\b", re.MULTILINE)
_USES = re.compile(r"\$\{?[#!]?([A-Za-z_]\w*)")
_ARITHMETIC = re.compile(r"\(\((.{0,300}?)\)\)")
_SETTERS = frozenset({"", "export", "declare", "readonly", "for", ":"})
_TALK = frozenset({"echo", "printf", "date"})
_LOOKING = _TALK | names_in("[ [[ test true ls cat head tail grep wc du df nvidia-smi")
_GUARDS = names_in("[ [[ test grep command which ssh nslookup getent nc ping")
_OURS = frozenset({*environment.ON_EVERY_NODE, "RANK", "LOCAL_RANK"})
_WIRING_NAME = re.compile(r"MASTER|HEAD|HOST|RANK|WORLD|NODE|WORKER|SSH|ADDR|(^|_)(IP|NP|PORT)(_|$)|^(OMPI|PRTE)_")
# What wiring is made of. A dropped statement that runs anything else earns a warning.
_PLUMBING = (
    _SETTERS
    | _TALK
    | names_in("""
    [ [[ test true break continue exit exec sleep ssh sshd ssh-keygen service mkdir sed grep awk cut cat cp
    chmod tee nslookup getent nc ping hostname printenv read command
    """)
)


class Unsplittable(Exception):
    """The launcher cannot be lifted out of its command line. The text completes "because ..."."""


@dataclass(frozen=True)
class Statement:
    text: str
    at: Value
    start: int = 0  # where it starts in its script; in the scalar `at` it stands there or further on

    @cached_property
    def place(self) -> Word:
        first = self.text.split("\n")[0]
        offset = max(0, (self.at.text or "").find(self.text, self.start))
        return Word(first, first, self.at, offset, shell=True)

    @cached_property
    def commands(self) -> list[Command]:
        return shell.parse(Word(self.text, self.text, self.at, self.place.offset, shell=True))

    @cached_property
    def programs(self) -> set[str]:
        return {command.name for command in self.commands}

    @cached_property
    def assigns(self) -> set[str]:
        if not self.programs & _SETTERS:
            return set()
        return {"".join(names) for names in _ASSIGNS.findall(self.text)}

    @property
    def only_sets(self) -> bool:
        return self.programs <= _SETTERS

    @property
    def exports(self) -> bool:
        return re.search(r"\b(export|declare +-\w*x)", self.text) is not None

    @property
    def only_talks(self) -> bool:
        return self.programs <= _TALK and not any(command.redirected for command in self.commands)


def uses(text: str) -> set[str]:
    names = set(_USES.findall(text))
    return names | {name for sum_ in _ARITHMETIC.findall(text) for name in environment.NAME.findall(sum_)}


def whole(script: Word) -> list[Statement]:
    return [Statement(script.text[start:end], script.at, start) for start, end in statements(script.text)]


def around(launch: Launch, draft: ManifestDraft, mpi: bool) -> tuple[list[Statement], list[Statement]]:
    """The statements before and after the launcher's."""
    text, command, at = launch.command.script, launch.command, launch.word.at
    before: list[Statement] = []
    after: list[Statement] = []
    spans, entered = deque(statements(text)), False
    while spans:
        start, end = spans.popleft()
        branch = _ON_FIRST_NODE.match(text, start) if mpi else None
        if end <= command.start:
            before.append(Statement(text[start:end], at, start))
        elif start > command.start:
            after.append(Statement(text[start:end], at, start))
        elif branch and (inner := statements(text, branch.end())) and command.start < inner[-1][1]:
            place = Statement(text[start:end], at, start).place
            draft.note(place, "this `if` is left out with its other branch: rankup starts mpirun on one node")
            spans.extendleft(reversed(inner))
            entered = True
        else:
            head = text[start : command.start].rstrip(" \t\n\\")
            head, timed = re.subn(r"(?<![^\s&])time( +-p)?$", "", head)
            head = head.rstrip()
            if timed:
                draft.supplied(launch.word, "time")
            if (command.conditional and not entered) or command.loop or (head and not _is_chain(head)):
                raise Unsplittable("it runs inside a condition, a loop or a function")
            if head:
                before.append(Statement(head.removesuffix("&&").rstrip(), at, start))
            _check_tail(launch, Statement(text[command.end : end], at, command.end), draft)
    return before, after


def _is_chain(head: str) -> bool:
    """Whether `head` is whole commands, with the launcher running only if they succeed."""
    return head.endswith("&&") and len(statements(f"{head} x\ny")) == 2


def _check_tail(launch: Launch, tail: Statement, draft: ManifestDraft) -> None:
    if launch.command.then == "&":
        raise Unsplittable("it runs in the background")
    if others := tail.programs - _TALK - {"tee", "ts", "sleep", "exit", "true"}:
        raise Unsplittable(f"its result goes on to {listing(sorted(others))}")
    line = launch.command.script[launch.command.start : launch.command.end]
    if re.search(r"\s<(?!\()", shell.without_quoted(line)) or tail.text.lstrip().startswith("<<"):
        raise Unsplittable("its input is redirected")
    if _writes(tail):
        raise Unsplittable("a file is written after it")
    if "tee" in tail.programs or (launch.command.redirected and re.search(r">(?!&)", line)):
        draft.warn(launch.word, "the launcher's output no longer goes to a file", "`rankup logs` has it")
    if "||" in tail.text:
        draft.note(launch.word, "the `||` after the launcher is left out, so a failure now fails the run")
    elif tail.programs - {"tee", "ts"}:
        draft.supplied(launch.word, f"{listing(sorted(tail.programs))} after the launcher")


def _writes(statement: Statement) -> bool:
    return any(
        re.search(r">(?!>|&|\s*/dev/)", each.script[each.start : each.end])
        for each in statement.commands
        if each.redirected
    )


def check_login(argv: list[Word], draft: ManifestDraft) -> None:
    if shell.script_word(argv) and any(re.fullmatch(r"-(?=.*l)[a-z]+|--login", word.text) for word in argv):
        draft.warn(argv[0], "no login shell runs now", "if it set up the path, add `setup: . /etc/profile`")


def check_after(after: list[Statement], draft: ManifestDraft, mpi: bool = False) -> None:
    """A job file has no step after the ranks, so only what does no work can be let go."""
    for statement in after:
        what = f"{listing(sorted(statement.programs))} after the launcher"
        if _IDLE.fullmatch(statement.text) or statement.only_talks:
            draft.supplied(statement.place, what)
        elif mpi and statement.programs <= _LOOKING and not _writes(statement):
            draft.warn(statement.place, "this look at the results is left out: nothing runs after the ranks")
        else:
            raise Unsplittable(f"line {statement.place.line} does more work after it")


def setup(before: list[Statement], needed: set[str], draft: ManifestDraft, mpi: bool) -> list[Statement]:
    """The statements that still have a purpose. `needed` is the variables that the ranks' command reads."""
    kept: list[Statement] = []
    lost: set[str] = set()
    for statement in (part for each in before for part in _apart(each, mpi)):
        wiring = _wires(statement, mpi)
        if _IDLE.fullmatch(statement.text):
            draft.supplied(statement.place, statement.text.split()[0])
        elif re.fullmatch(r"export( +\w+)+", statement.text) and {*statement.text.split()[1:]} <= lost | _OURS:
            _drop_wiring(statement, draft)
        elif wiring or (statement.assigns & _OURS and statement.programs <= _PLUMBING):
            lost |= statement.assigns - _OURS
            _drop_wiring(statement, draft)
        elif statement.assigns & _OURS:
            raise Unsplittable(f"line {statement.place.line} sets the rank or the master amid other work")
        elif missing := uses(statement.text) & lost - statement.assigns:
            if not statement.programs <= _SETTERS | _TALK:
                raise Unsplittable(f"line {statement.place.line} needs {listing(sorted(missing))}, from its wiring")
            lost |= statement.assigns
            _drop_wiring(statement, draft)
        else:
            lost -= statement.assigns
            kept.append(statement)
    if missing := needed & lost - {"WORLD_SIZE"}:
        raise Unsplittable(f"the ranks need {listing(sorted(missing))}, which the script takes from its wiring")
    return _still_used(kept, needed, draft)


def _wires(statement: Statement, mpi: bool) -> bool:
    return bool(_WAITING.search(statement.text) or (mpi and _MPI_WIRING.search(statement.text)))


def _apart(statement: Statement, mpi: bool) -> list[Statement]:
    """An `&&` chain or an `export` that holds wiring, in pieces, so that the rest of it is not left out too."""
    if not (_wires(statement, mpi) or statement.assigns & _OURS) or "<<" in statement.text:
        return [statement]
    parts = [Statement(text, statement.at, statement.start) for text in links(statement.text)]
    if len(parts) > 1:
        guarded = "||" in statement.text or any(
            each.programs <= _GUARDS | _TALK and each.programs & _GUARDS for each in parts[:-1]
        )
        return [statement] if guarded else [piece for each in parts for piece in _apart(each, mpi)]
    if len(statement.commands) == 1 and statement.text.startswith(("export ", "mkdir -p ")):
        head = "export" if statement.exports else "mkdir -p"
        items = statement.commands[0].words[len(head.split()) :]
        if not (statement.commands[0].redirected or any(word.text.startswith("-") for word in items)):
            return [Statement(f"{head} {word.raw}", statement.at) for word in items] if items[1:] else [statement]
    return [statement]


def _other_work(statement: Statement) -> set[str]:
    """What a statement does besides wiring: the programs that it runs, and the variables that it exports."""
    work = statement.programs - _PLUMBING
    for command in statement.commands:
        words = [word.text for word in command.words[1:] if not word.text.startswith("-")]
        if command.name == "export":
            names = {word.partition("=")[0] for word in words}
            work |= {name for name in names if not _WIRING_NAME.search(name.upper())}
        elif command.name in ("mkdir", "cp") and not re.search("ssh|host|mpi", " ".join(words), re.IGNORECASE):
            work.add(command.name)
    return work


def _drop_wiring(statement: Statement, draft: ManifestDraft) -> None:
    if work := _other_work(statement):
        message = f"this statement wires the nodes together and is left out, its {listing(sorted(work))} included"
        draft.warn(statement.place, message, "put whatever is still needed in `setup`, or in the image")
    else:
        named = statement.only_sets and statement.assigns
        draft.supplied(statement.place, listing(sorted(statement.assigns)) if named else "script wiring")


def _still_used(kept: list[Statement], needed: set[str], draft: ManifestDraft) -> list[Statement]:
    """Without the variables that only the launcher's flags read, and progress messages with nothing to report."""
    silent = all(statement.only_sets or statement.only_talks for statement in kept)
    exports_all = any(statement.programs == {"set"} for statement in kept)
    wanted, result = {*needed, *draft.fields.get("env", ())}, list[Statement]()
    for statement in reversed(kept):
        private = statement.only_sets and statement.assigns and not (statement.exports or exports_all)
        if silent and statement.only_talks:
            draft.supplied(statement.place, "a progress message")
        elif private and not statement.assigns & wanted:
            draft.supplied(statement.place, listing(sorted(statement.assigns)))
        else:
            wanted |= uses(statement.text) | (set(statement.text.split()) if statement.exports else set())
            result.append(statement)
    return result[::-1]


def take_fields(kept: list[Statement], draft: ManifestDraft) -> list[Statement]:
    """Put the leading statements into fields for as long as they fit one. Returns the rest."""
    readers: dict[str, set[str]] = defaultdict(set)  # for each variable, the entries of `env` that use it
    for name, value in (draft.get("env") or {}).items():
        for used in uses(str(value)):
            readers[used].add(name)
    for index, statement in enumerate(kept):
        if not _as_field(statement, readers, draft):
            return kept[index:]
    return []


def _as_field(statement: Statement, readers: dict[str, set[str]], draft: ManifestDraft) -> bool:
    """Turn a plain `export` into `env` or a plain `cd` into `workdir`, if that is all the statement is."""
    if len(statement.commands) != 1 or statement.commands[0].redirected:
        return False
    name, words = statement.commands[0].name, statement.commands[0].words[1:]
    if name == "cd" and len(words) == 1 and re.fullmatch(r"/[^$*?`\[{]*", words[0].text):
        draft.put("workdir", words[0].text, statement.place)
        return True
    pairs = [(word.text.partition("=")[0], word) for word in words if re.match(r"[A-Za-z_]\w*=", word.text)]
    values = [environment.from_shell(value_of(word)) for _, word in pairs]
    if name != "export" or len(pairs) != len(words) or None in values or "PWD" in uses(statement.text):
        return False
    if any(environment.is_reference(it, draft) or readers[it] - {it} for it, _ in pairs):
        return False  # `env` has one value for each name, and the earlier one is still needed
    for (variable, _), value in zip(pairs, values, strict=True):
        for used in uses(draft.get("env", variable) or ""):
            readers[used].discard(variable)
        environment.put(variable, value or "", statement.place, draft)
        for used in uses(draft.get("env", variable)):
            readers[used].add(variable)
    return True


def value_of(assignment: Word) -> Word:
    """What follows the first `=`, with the whole word's quoting still in `raw`."""
    return Word(assignment.text.partition("=")[2], assignment.raw, assignment.at, assignment.offset, assignment.shell)
