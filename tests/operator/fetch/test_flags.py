import pytest

from fleetprof.errors import BadInputError
from fleetprof_cli.options.gateway import fetch_options

FINE = {"fetch_listen": ":8443", "namespace": "fleetprof", "nodes_configmap": "nodes"}
FINE |= {"reader_bindings": "readers"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"namespace": None}, "--fetch-listen needs --namespace"),
        ({"fetch_listen": None}, "--nodes-configmap needs --fetch-listen"),
        ({"fetch_listen": "8443"}, "write HOST:PORT"),
        ({"namespace": "a/b"}, "--namespace must be"),
        ({"nodes_configmap": "../secrets/ca"}, "--nodes-configmap must be"),
        ({"reader_bindings": "../cluster-admin"}, "--reader-bindings must be"),
        ({"fetch_listen": None, "nodes_configmap": None}, "--reader-bindings needs"),
    ],
)
def test_a_bad_flag_is_refused_by_name(flags, words):
    with pytest.raises(BadInputError, match=words):
        fetch_options(FINE | flags)
