"""What both daemons share: logs, metrics, health probes, addresses, rate limits and backoff."""
