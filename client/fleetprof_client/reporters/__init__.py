"""Each turns added-up profiles into text, and decides nothing about the data."""
