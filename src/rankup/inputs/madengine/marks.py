"""The lines of a run's output from which madengine's `perf.csv` is made."""

# A node's own figure, as in `performance: 1.4e4 samples_per_second`.
PERFORMANCE = r"performance:\s+([-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
MODEL_LINE = "madengine_model: "  # then JSON: the columns that describe the model
ROW_LINE = "multiple_results: "  # then one line of the model's own CSV
