"""A trained controller: its signals, its arithmetic, its file and its exports."""
