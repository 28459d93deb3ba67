"""The process manager's side of PMI-1, through which MPICH's ranks find each other.

Each rank inherits one end of a socket pair. Unlike under mpiexec, nothing listens on a port.
"""

import selectors
import socket
from contextlib import suppress


class PmiServer:
    def __init__(self, job: str, ranks: int) -> None:
        self._selector = selectors.DefaultSelector()
        self._ranks = ranks
        self._at_barrier: list[socket.socket] = []
        self._values = {"PMI_process_mapping": f"(vector,(0,1,{ranks}))"}  # all on one machine
        self._answers = {
            "init": "response_to_init rc=0 pmi_version=1 pmi_subversion=1",
            "get_maxes": "maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024",
            "get_appnum": "appnum rc=0 appnum=0",
            "get_my_kvsname": f"my_kvsname rc=0 kvsname={job}",
            "get_universe_size": f"universe_size rc=0 size={ranks}",
            "put": "put_result rc=0",
            "finalize": "finalize_ack rc=0",
        }

    def connect(self) -> socket.socket:
        """Return the socket that a new rank inherits."""
        ours, theirs = socket.socketpair()
        self._selector.register(ours, selectors.EVENT_READ, (ours, bytearray()))
        return theirs

    def serve(self, seconds: float) -> None:
        """Answer the requests that are there, waiting at most that long for one."""
        for key, _ in self._selector.select(seconds):
            connection, unread = key.data
            received = b""
            with suppress(ConnectionError):
                received = connection.recv(65536)
            if not received:
                self._selector.unregister(connection)
                connection.close()
            *requests, unread[:] = (unread + received).split(b"\n")
            for request in requests:
                fields = (field.partition("=") for field in request.decode().split())
                self._answer(connection, {name: value for name, _, value in fields})

    def close(self) -> None:
        for key in self._selector.get_map().values():
            key.data[0].close()
        self._selector.close()

    def _answer(self, connection: socket.socket, request: dict[str, str]) -> None:
        command = request["cmd"]
        if command == "put":
            self._values[request["key"]] = request["value"]
        if command == "get":
            value = self._values.get(request["key"])
            _send(connection, f"get_result rc=0 value={value}" if value else "get_result rc=-1")
        elif command == "barrier_in":
            self._at_barrier.append(connection)
            if len(self._at_barrier) == self._ranks:
                while self._at_barrier:
                    _send(self._at_barrier.pop(), "barrier_out rc=0")
        else:
            _send(connection, self._answers.get(command, f"{command}_result rc=-1"))


def _send(connection: socket.socket, answer: str) -> None:
    with suppress(OSError):  # the launcher learns of a dead rank from its status
        connection.sendall(f"cmd={answer}\n".encode())
