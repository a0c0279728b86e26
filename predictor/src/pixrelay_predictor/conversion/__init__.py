"""From a torch module to an OpenVINO graph, and that graph on disk."""
