"""Prints which kinds of socket can be made. None is connected."""

import errno
import socket

KINDS = """
AF_UNIX SOCK_STREAM
AF_UNIX SOCK_DGRAM
AF_UNIX SOCK_SEQPACKET
AF_INET SOCK_STREAM
AF_INET SOCK_DGRAM
AF_INET SOCK_DGRAM IPPROTO_ICMP
AF_INET SOCK_RAW IPPROTO_ICMP
AF_INET SOCK_RAW IPPROTO_TCP
AF_INET SOCK_RAW IPPROTO_RAW
AF_INET6 SOCK_STREAM
AF_INET6 SOCK_DGRAM
AF_INET6 SOCK_DGRAM IPPROTO_ICMPV6
AF_INET6 SOCK_RAW IPPROTO_ICMPV6
AF_INET6 SOCK_RAW IPPROTO_UDP
AF_NETLINK SOCK_RAW NETLINK_ROUTE
AF_PACKET SOCK_RAW
"""

for kind in KINDS.strip().splitlines():
    try:
        socket.socket(*(getattr(socket, name) for name in kind.split())).close()
        print(kind, "ok")
    except OSError as error:
        print(kind, errno.errorcode[error.errno])
