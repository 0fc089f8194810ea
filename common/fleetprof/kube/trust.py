"""Trusts the API server's CA as kubectl does, on every release of Python."""

import ssl


def trust_as_kubectl(context: ssl.SSLContext) -> ssl.SSLContext:
    """Python's defaults differ from Go's in two ways that refuse real clusters.

    Before 3.13 they want a self-signed root, and a cluster's CA may be an intermediate. From 3.13
    they demand extensions that older EKS and GKE certificates lack.
    """
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.hostname_checks_common_name = False
    return context
