"""Calls a server by any of the three protocols: for users, and for the transformer."""

from pixrelay.client.connection import Connection, Target


def connect(protocol: str, target: Target) -> Connection:
    # Imported here, so that a transformer pays only for the protocol that it uses.
    if protocol == "grpc-v2":
        from pixrelay.client.grpc_connection import GrpcConnection

        return GrpcConnection(target)
    from pixrelay.client.rest_connection import V1Connection, V2Connection

    return V1Connection(target) if protocol == "v1" else V2Connection(target)
