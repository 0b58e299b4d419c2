"""Where the roles run: in one process, or on Ray."""
