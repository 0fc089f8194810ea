"""One shop in Java, JavaScript, Ruby and PHP, for the tests and benchmarks of their frames.

Each language has a cart of known shape, and a service on a real web framework.
"""
