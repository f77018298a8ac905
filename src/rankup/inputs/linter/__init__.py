"""Find and repair mistakes in training manifests, job files and madengine configs, offline.

`check` reads one text, `rules` holds the checks, `fixer` edits the text, and `run` walks files and folders.
"""
