"""Times the threads that block, from a hook on sched_switch, and finds those that have already."""
