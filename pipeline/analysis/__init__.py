"""Functions of a result: how many modes are real, what they mean, and whether the result is right."""
