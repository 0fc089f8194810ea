"""Policies as files, and the definitions that the API server checks them by."""
