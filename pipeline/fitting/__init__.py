"""A fit, from settings to a result: solving to the tolerance, then components, scores and attributes."""
