"""Is this cluster ready for this job? The checks read and make dry runs; they change nothing."""
