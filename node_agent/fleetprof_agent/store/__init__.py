"""The last day's profiles on this node: kept, merged as they age, and read for the operator.

Profiles outlive the pod, the policy and the agent, but not the node. The store is a sink: the
writer hands it finished intervals, and the daemon tells it what each policy is doing.

    writing    profile_store, folders, eviction, clock
    coverage   recorder, coverage_file, migration
    merging    compaction, and in a child process merge_job
    queries    queries, query_limits, selection, and in a child process query_job and filtering

In STATE_DIR/v1:

    profiles/POLICY/   one policy's files, named as `fleetprof.coverage.stored` says
    coverage.jsonl     when each policy sampled, and why not at other times
    window.json        the store's clock

A rollback deletes no profile. A file of a later release is kept until it expires, is never merged,
and reads as `NewerFormat`. The first release's `.pb.gz` files are read, and never merged either.
"""
