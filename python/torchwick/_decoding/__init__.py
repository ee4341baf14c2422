"""What a session's plans do, as functions to trace. `csrc/generate` decides which of them run, and on what."""
