"""The operator's use of the API server: requests, watches and the Lease."""
