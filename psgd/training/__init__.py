"""Options in, a Run out: set-up, recording, progress, resuming, and a replay's verdict."""
