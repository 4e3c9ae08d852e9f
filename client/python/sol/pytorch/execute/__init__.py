"""Gets a plan for each segment of a graph, and runs those with the fallbacks between them."""
