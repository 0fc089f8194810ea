"""What the three users of the API server share. Nothing here imports the `kubernetes` package."""
