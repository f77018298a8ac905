"""Measure the network between nodes, judge the figures, and find the nodes that hold it back."""
