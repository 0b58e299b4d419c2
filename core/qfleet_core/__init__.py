"""What every role shares: config, records, networks and policies."""
