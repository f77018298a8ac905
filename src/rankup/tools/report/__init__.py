"""One self-contained HTML page about a run, to attach to a ticket or keep after the run is removed."""
