"""Small problems on a result's modes, each of which gives a new result."""
