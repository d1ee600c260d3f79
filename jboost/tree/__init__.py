"""Tree arrays, split search and the grower."""
