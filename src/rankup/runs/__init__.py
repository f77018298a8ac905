"""A started run as its callers see it, wherever it runs: its state, its log lines and its controls."""

from rankup.runs.lines import Event, LogLine, parse_event, parse_line
from rankup.runs.run import Run
from rankup.runs.status import FINAL_STATES, FORMAT, AttemptStatus, NodeStatus, Record, State, Status

__all__ = [
    "FINAL_STATES",
    "FORMAT",
    "AttemptStatus",
    "Event",
    "LogLine",
    "NodeStatus",
    "Record",
    "Run",
    "State",
    "Status",
    "parse_event",
    "parse_line",
]
