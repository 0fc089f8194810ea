"""Names, lines and inlined calls that are added when a profile is read."""
