"""Names for generated code, from the perf maps that JIT compilers write."""
