"""What any long-running process needs: threads, ports, logs, metrics and workers."""
