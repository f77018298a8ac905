"""From any file that a user brings to a `Job`, or to findings about that file."""
