"""How the input becomes the matrix: one file a step, and the recipe that chains them."""
