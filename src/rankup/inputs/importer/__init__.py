"""Turn a training manifest into the shortest job file that means the same.

Each part of the manifest becomes a job field, is kept under `pod:`, or is named in a note. What cannot be
carried without changing the training is refused with the reason.
"""

from rankup.inputs.importer.conversion import Imported, convert, read

__all__ = ["Imported", "convert", "read"]
