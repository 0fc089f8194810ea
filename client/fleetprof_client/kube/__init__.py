"""The user's cluster, found and spoken to as kubectl does."""
