"""What naming frames takes both on a node and where a profile is read."""
