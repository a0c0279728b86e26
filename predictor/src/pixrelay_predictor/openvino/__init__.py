"""From a torch module to an OpenVINO graph, its rewrites, and its folder on disk."""
