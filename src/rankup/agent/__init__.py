"""What runs on each node, in the user's image, on Python 3.8 with the standard library alone.

Every agent connects to the lead (node 0, or a launcher pod). The lead starts an attempt once all are ready, and at
the first fault has every node halt, then end or start again in place. `gang` makes those decisions and `node` carries
them out. Nothing received over the network is ever run.
"""
