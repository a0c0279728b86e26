"""What both services share: the HTTP and gRPC fronts, the pipeline and the life cycle."""
