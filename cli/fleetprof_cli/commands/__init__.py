"""One module for each command: it checks the input, calls the library, and prints."""
