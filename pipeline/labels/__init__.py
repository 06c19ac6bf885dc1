"""From labelled variables to the rows and columns of a matrix: selection, layout, and matching by label."""
