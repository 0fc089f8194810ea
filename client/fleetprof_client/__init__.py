"""The library behind the commands: all that runs on a user's machine, and in neither daemon."""
