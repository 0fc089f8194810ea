"""Redeems ProfileRequests: asks the nodes, and relays what they upload to whoever asked.

Clients come through the API server's service proxy. An aggregated API would know its callers, but
while it was down no namespace in the cluster could be deleted. No profile is parsed or stored here,
so a large or hostile one costs only the copying.
"""
