"""What is built on runs and clusters: diagnosis, results, the report, doctor, the fabric test, node groups."""
