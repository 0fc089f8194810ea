"""Redeems ProfileRequests: asks the nodes, and relays what they upload to whoever asked."""
