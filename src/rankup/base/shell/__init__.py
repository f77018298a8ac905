"""The one reader of shell text, for job commands, manifests' scripts and madengine's commands alike.

It is a reader, not a shell: it never fails, expands nothing and runs nothing, and its time is linear in the text.
"""

from rankup.base.shell.launchers import launcher_at, launchers_in
from rankup.base.shell.parser import Command, PlainWord, commands, first_words, parse, script_word
from rankup.base.shell.programs import ASSIGNMENT, SHELLS, is_python, program_name, script_among
from rankup.base.shell.statements import links, statements
from rankup.base.shell.tokens import without_quoted, without_single_quoted

__all__ = [
    "ASSIGNMENT",
    "SHELLS",
    "Command",
    "PlainWord",
    "commands",
    "first_words",
    "is_python",
    "launcher_at",
    "launchers_in",
    "links",
    "parse",
    "program_name",
    "script_among",
    "script_word",
    "statements",
    "without_quoted",
    "without_single_quoted",
]
