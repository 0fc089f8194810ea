"""Java, and the other languages that run on HotSpot."""
