"""Wakes the agent when a CPU goes offline or comes online, through the kernel's uevents."""

import errno
import socket

_NETLINK_KOBJECT_UEVENT = 15
_KERNEL_GROUP = 1


class HotplugWatch:
    """Where uevents don't reach the agent, a change is seen at the next interval."""

    def __init__(self) -> None:
        self.fd: int | None = None
        try:
            self._socket = socket.socket(
                socket.AF_NETLINK, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, _NETLINK_KOBJECT_UEVENT
            )
            self._socket.bind((0, _KERNEL_GROUP))
        except OSError:
            return
        self.fd = self._socket.fileno()

    def changed(self) -> bool:
        """Call when the descriptor is readable."""
        try:
            return b"@/devices/system/cpu/cpu" in self._socket.recv(256)
        except OSError as error:
            return error.errno == errno.ENOBUFS

    def close(self) -> None:
        if self.fd is not None:
            self._socket.close()
