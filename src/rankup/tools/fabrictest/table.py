"""Read the output of nccl-tests, rccl-tests and rankup's own benchmark.

Real logs are untidy: launchers put tags in the middle of rows, NCCL's messages cut rows in two, and
the columns have changed three times. So a row is found by its shape anywhere in a line, the header
(when there is one) says what its cells mean, and only whole rows count.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from rankup.tools.diagnose.transport import TransportReader

_LONGEST_LINE = 4096
_USUAL_COLUMNS = ["time", "algbw", "busbw", "#wrong", "time", "algbw", "busbw", "#wrong"]  # out of place, in place
_TAG = re.compile(r"\[[^\[\]\s]*\d,\d+\]<std(?:out|err)>: ?|\x1b\[[0-9;]*[A-Za-z]|[\xa0\t]")
_PREFIX = re.compile(r"^(?:\s*(?:\[[^\]]*\]:?|\d+:(?=\s)|\d{4}-\d\d-\d\dT\S+(?: std\w+ [FP])?))+")
_NCCL_MESSAGE = re.compile(r":\d+:\d+ \[-?\d+\] ")
_GLUED_CELL = re.compile(r"N/A|-?[\d.]+(?=[A-Za-z])")
_TYPES = r"u?int\d*|half|float\d*|double|bfloat16|f(?:p)?8\w*|char"
_ROW = re.compile(rf"(?<![\w.])(\d{{1,15}})\s+(\d{{1,15}})\s+({_TYPES})\b(?:\s+([a-z]+)\b)?(.*)")
_CELL = re.compile(r"N/A|-?\d{1,15}(?:\.\d*)?(?:e[-+]?\d\d?)?\*?")
_HEADER = re.compile(r"\bsize\s+count\s+type\b.{0,200}?\b((?:cpu)?time\s+algbw\s+busbw.*)")
_DEVICE = re.compile(r"\bRank\s+(\d{1,7})\s+(?:Group\s+\d+\s+)?Pid\s+\d+\s+on\s+(\S+)\s+device")
_STARTING = re.compile(r"Collective test starting: (?:\S*/)?(\w+?)_perf")
_PROGRAM = re.compile(r"\b(all_reduce|all_gather|alltoall|reduce_scatter|broadcast|reduce|sendrecv)_perf")
_SETTINGS = re.compile(r"\bnThread \d+ nGpus \d+")
_OWN = re.compile(r"# rankup benchmark: torch (\S+) backend (\w+)")
_BOUNDS = re.compile(r"Out of bounds values\s*:\s*(\d{1,15})")
_AVERAGE = re.compile(r"Avg bus bandwidth\s*:\s*(\d+(?:\.\d*)?(?:e[-+]?\d\d?)?)?")
_FAILURE = re.compile(r"Test (?:\w+ )?failure|Test timeout|# error: ")


@dataclass(frozen=True)
class Cells:
    """One measurement: microseconds, GB/s, GB/s, and wrong values (None when not counted)."""

    time_us: float
    algbw: float
    busbw: float
    wrong: int | None


@dataclass(frozen=True)
class Row:
    """One message size. `cells` holds the out-of-place and in-place runs, or the only one."""

    size: int
    count: int
    dtype: str
    redop: str | None
    root: int | None
    cells: tuple[Cells, ...]

    @property
    def best(self) -> Cells:
        return max(self.cells, key=lambda cells: (cells.busbw, cells.algbw))

    @property
    def wrong(self) -> int | None:
        counts = [cells.wrong for cells in self.cells if cells.wrong is not None]
        return sum(counts) if counts else None


@dataclass
class Table:
    """What one run of one collective printed. None means that the output does not say."""

    named: str | None = None
    tool: str = "nccl-tests"
    backend: str | None = None
    hosts: dict[int, str] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    validated: bool = False
    out_of_bounds: int | None = None
    average_busbw: float | None = None
    complete: bool = False
    failures: list[str] = field(default_factory=list)
    transport: TransportReader = field(default_factory=TransportReader)

    @property
    def collective(self) -> str | None:
        """Its name, or all-reduce where the rows can be nothing else.

        Send-receive also prints `sum` with no root, but has a factor of 1 and never checks in place.
        """
        if self.named or not self.rows:
            return self.named
        row = max(self.rows, key=lambda row: row.size)
        if row.redop in (None, "none") or (row.root or 0) > 0:
            return None
        flattered = row.best.busbw > row.best.algbw * 1.2
        pair = row.root == -1 and row.best.busbw == row.best.algbw and row.cells[-1].wrong is not None
        return "all_reduce" if flattered or pair else None

    @property
    def ranks(self) -> int | None:
        return max(self.hosts) + 1 if self.hosts else None

    @property
    def nodes(self) -> int | None:
        return len(set(self.hosts.values())) or None

    @property
    def peak_busbw(self) -> float | None:
        return max((row.best.busbw for row in self.rows), default=None)

    @property
    def largest(self) -> Row | None:
        return max(self.rows, key=lambda row: (row.size, row.best.busbw), default=None)

    @property
    def wrong(self) -> int | None:
        """Wrong values. The footer counts failed checks, not values, and says 0 even if none was made."""
        counts = [row.wrong for row in self.rows if row.wrong is not None]
        if sum(counts) or self.out_of_bounds:
            return sum(counts) or self.out_of_bounds
        if counts:
            return 0
        return self.out_of_bounds if self.validated else None


class _Parser:
    def __init__(self) -> None:
        self.tables = [Table()]
        self._columns: list[str] = []
        self._has_root = False
        self._partial: tuple[re.Match[str], list[str]] | None = None
        self._settings_seen = False

    def feed(self, line: str) -> None:
        line = _TAG.sub(" ", line[:_LONGEST_LINE]).rstrip()
        if "NCCL " in line and (message := _NCCL_MESSAGE.search(line)):
            # NCCL's message may start right after a row's last cell, with no space before the host.
            before, _, host = line[: message.start()].rpartition(" ")
            cell = _GLUED_CELL.match(host) if before.strip() and not before.endswith(":") else None
            text = line[len(before) + 1 + cell.end() :] if cell else line
            self._begin_if(self.tables[-1].complete and "Bootstrap" in text)
            self.tables[-1].transport.feed(text)
            line = f"{before} {cell[0] if cell else ''}"
        elif self.tables[-1].transport.feed(line):
            return
        if not self._row(line):
            self._remark(line)

    def _begin_if(self, another: bool) -> None:
        if another:
            self.tables.append(Table())
            self._columns = []
            self._partial = None
            self._settings_seen = False

    def _row(self, line: str) -> bool:
        if match := _ROW.search(line):
            self._partial = (match, _leading_cells(match[5]))
        elif self._partial and (more := _leading_cells(_PREFIX.sub("", line))):
            self._partial[1].extend(more)
        else:
            return False
        match, cells = self._partial
        if row := self._whole_row(match, cells):
            self._begin_if(self.tables[-1].complete)
            self.tables[-1].rows.append(row)
            # Only the old `error` column has exponents, and it is printed only when values are checked.
            if any("e-" in cell or "e+" in cell for cell in cells):
                self.tables[-1].validated = True
            self._partial = None
        return True

    def _whole_row(self, match: re.Match[str], cells: list[str]) -> Row | None:
        root = ""
        if cells and self._starts_with_root(cells):
            root, *cells = cells
        columns = self._columns or _USUAL_COLUMNS
        starts = [at - 1 for at, name in enumerate(columns) if name == "algbw"]
        if len(cells) < starts[-1] + 4:
            return None
        measured = []
        for at in starts:
            time, algbw, busbw, check = (cell.rstrip("*") for cell in cells[at : at + 4])
            if "N/A" in (time, algbw, busbw):
                return None
            # The old `error` column is a rounding distance, such as 5e-07 or 0e+00, and not a count.
            distance = "error" in columns or (not self._columns and not root and "e" in check)
            wrong = None if check == "N/A" or distance else abs(int(float(check)))
            measured.append(Cells(float(time), float(algbw), float(busbw), wrong))
        number = int(root) if re.fullmatch(r"-?\d+", root) else None
        return Row(int(match[1]), int(match[2]), match[3], match[4], number, tuple(measured))

    def _starts_with_root(self, cells: list[str]) -> bool:
        if self._columns:
            return self._has_root
        # With no header the row must tell: a measurement has four cells, and a root is one more.
        return cells[0] == "-1" or len(cells) % 4 == 1

    def _remark(self, line: str) -> None:
        table = self.tables[-1]
        if match := _STARTING.search(line):
            self._begin_if(bool(table.rows) or self._settings_seen or table.backend is not None)
            self.tables[-1].named = match[1]
        elif _SETTINGS.search(line):
            self._begin_if(bool(table.rows) or self._settings_seen)
            self._settings_seen = True
        elif match := _HEADER.search(line):
            self._begin_if(table.complete)
            self._columns = match[1].split()
            self._has_root = " root " in line
            self._partial = None
        elif match := _DEVICE.search(line):
            table.hosts[int(match[1])] = match[2]
        elif match := _OWN.search(line):
            table.tool, table.backend = f"torch {match[1]}", match[2]
        elif match := _BOUNDS.search(line):
            table.out_of_bounds = int(match[1])
            table.complete = True
            self._partial = None
        elif match := _AVERAGE.search(line):
            table.average_busbw = float(match[1]) if match[1] else None
            table.complete = True
        elif _FAILURE.search(line):
            table.failures.append(_PREFIX.sub("", line).strip().removeprefix("# error: "))
        elif "rccl-tests" in line:
            table.tool = "rccl-tests"
        elif not table.rows and not table.named and (match := _PROGRAM.search(line)):
            table.named = match[1]


def _leading_cells(text: str) -> list[str]:
    cells = []
    for word in text.split():
        if not _CELL.fullmatch(word):
            break
        cells.append(word)
    return cells


def parse(lines: Iterable[str]) -> list[Table]:
    """Every benchmark run in the output, in order; none if it is some other kind of text."""
    parser = _Parser()
    for line in lines:
        parser.feed(line)
    return [t for t in parser.tables if t.rows or t.hosts or t.failures or t.backend or t.complete]
