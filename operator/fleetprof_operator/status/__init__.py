"""From the fleet's state to status, Events and metrics, and when to write them."""
