"""Knowledge kept as data: machines, and the variables that libraries read."""
