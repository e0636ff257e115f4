"""How the recorder runs inside a program without changing it: patches, the hook guard and signal handlers."""
