"""Reports, recording, logs and metrics."""
