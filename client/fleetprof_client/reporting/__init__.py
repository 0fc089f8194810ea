"""A report from start to end: read the files, refuse a loss, choose a reporter, and write."""
