"""The last day's profiles on this node: kept, merged as they age, and read for the operator."""
