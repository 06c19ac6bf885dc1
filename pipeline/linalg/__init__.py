"""The prepared matrix as an operator, the passes that read it, the solvers, and the planner."""
