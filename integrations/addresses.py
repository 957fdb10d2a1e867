"""Which addresses the service may connect to. Users choose its URLs, and must not reach what only it can see."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network

Address = IPv4Address | IPv6Address
Networks = Sequence[IPv4Network | IPv6Network]

PLAIN_HTTP = (
    "The token would travel to {} unencrypted. Use https, or list that network in OPBLAME_PRIVATE_NETWORKS if you "
    "trust all that is on it."
)
GLOBAL_UNICAST = IPv6Network("2000::/3")
NAT64 = IPv6Network("64:ff9b::/96")
NOT_PUBLIC = (IPv4Network("192.0.0.0/24"), IPv4Network("168.63.129.16/32"))
"""What `is_global` lets through: protocol assignments, before Python 3.11.10, and Azure's host services."""


def is_allowed(address: Address, private: Networks) -> bool:
    """Whether the address is public, or in one of the private networks that the operator allows."""
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    if any(address in network for network in private):
        return True
    if isinstance(address, IPv6Address):
        return address.is_global and address in GLOBAL_UNICAST
    return address.is_global and not address.is_multicast and not any(address in each for each in NOT_PUBLIC)


def may_go_plain(address: Address, private: Networks) -> bool:
    """Whether a token may be sent there with no TLS."""
    address = (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
    return address.is_loopback or any(address in network for network in private)


def parse_networks(text: str) -> list[IPv4Network | IPv6Network]:
    return [ip_network(each, strict=False) for each in text.replace(",", " ").split()]
