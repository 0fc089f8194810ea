"""Names and files, handled safely. Nothing here knows of profiles or policies."""
