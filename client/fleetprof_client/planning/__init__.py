"""What policies would cost a fleet, worked out before any of them runs."""
