"""Work done once for a file, by a confined child of low priority, and kept on disk."""
