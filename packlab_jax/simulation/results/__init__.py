"""What a `Run` shows, computed from its configuration and final progress."""
