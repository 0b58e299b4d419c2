"""Small problems, solved by planning or with a table of Q-values."""
