"""What a run produced: metrics read from its output, and files from its `results:` folder."""

from rankup.tools.results.metrics import MetricReader, Point, Series, series

__all__ = ["MetricReader", "Point", "Series", "series"]
