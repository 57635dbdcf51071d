"""Case studies, written on the public API alone."""
