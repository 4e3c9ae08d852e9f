"""The graph of operator calls that a run has made, its partition into segments, and their traces."""
