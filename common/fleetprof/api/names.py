"""Names and labels, by Kubernetes' own rules."""

from fleetprof.api.values import Text

GROUP = "fleetprof.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
POLICY_KIND = "ProfilingPolicy"
POLICY_PLURAL = "profilingpolicies"
POD_POLICY_KIND = "PodProfilingPolicy"
POD_POLICY_PLURAL = "podprofilingpolicies"
NODE_KIND = "ProfilingNode"
NODE_PLURAL = "profilingnodes"

_DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_DNS_SUBDOMAIN = f"{_DNS_LABEL}([.]{_DNS_LABEL})*"
_LABEL_WORD = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"

OBJECT_NAME = Text(
    _DNS_SUBDOMAIN,
    253,
    "must be a name of at most 253 lower-case letters, digits, '-' and '.', "
    "with a letter or digit at each end and around each '.', such as web-1",
)
NAMESPACE_NAME = Text(
    _DNS_LABEL,
    63,
    "must be a namespace's name of at most 63 lower-case letters, digits and '-', "
    "with a letter or digit at each end, such as shop",
)
CONTAINER_NAME = Text(
    _DNS_LABEL,
    63,
    "must be a container's name of at most 63 lower-case letters, digits and '-', "
    "with a letter or digit at each end, such as server",
)
LABEL_KEY = Text(
    f"({_DNS_SUBDOMAIN}/)?{_LABEL_WORD}",
    317,
    "must be a label key, such as pool or topology.kubernetes.io/zone",
)
LABEL_VALUE = Text(
    f"({_LABEL_WORD})?",
    63,
    "must be a label value of at most 63 letters, digits, '-', '_' and '.', "
    "with a letter or digit at each end, such as web",
)
