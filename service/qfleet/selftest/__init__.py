"""Training the real pipeline on problems whose exact answers are known."""
