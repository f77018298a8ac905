"""The node's copy of its log and of the journal, on a volume that outlives its pod. `protocol.stored` has the form."""
