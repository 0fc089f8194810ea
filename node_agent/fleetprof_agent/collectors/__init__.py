"""One folder for each kind of profile, and the plan, maps and buffers that they share."""
