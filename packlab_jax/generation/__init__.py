"""`pack`: stacks of starting configurations."""
