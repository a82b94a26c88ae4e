"""From a table of results to the next experiments. The table is the only state."""
