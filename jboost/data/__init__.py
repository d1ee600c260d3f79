"""From frames and arrays to columns, cut points and bins."""
