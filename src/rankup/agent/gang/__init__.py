"""The agent's decisions, as a pure state machine: an event and the time go in, and actions come out.

Nothing here touches a socket, a process or a clock, so a test can play thousands of fault orders in a second.
`Member` is one node's view, `Lead` decides for the gang, and `Machine` is what one agent runs: a member, and on the
lead's node both.
"""
