"""What was sampled, and why the rest was not. There is one record, and one way to read it.

record.py     on each node, timelines for each policy and kind. The store keeps it
stored.py     the names of the store's files, which show what is there
gaps.py       record and files -> what a span lacks. For fetches, exporters and `report`
shortfall.py  a reply's gaps -> words. For the fetched profile and the operator's audit log
"""
