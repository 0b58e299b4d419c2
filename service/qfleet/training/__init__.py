"""The life of one run, from its checks to its last checkpoint."""
