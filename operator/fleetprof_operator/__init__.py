"""The operator: matches policies to nodes, and turns reports into status.

It is the only writer of status. `kube` speaks to the API server, `state` holds what is known of the
fleet, and `channel` serves the agents. `status` and `fetch` read those, and never each other.
"""
