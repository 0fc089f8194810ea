"""What the Go toolchain leaves in a binary, stripped or not."""
