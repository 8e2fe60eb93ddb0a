"""What the server reports about itself: logs, metrics, the request log and spans."""
