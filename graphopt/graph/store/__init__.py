"""What a graph holds, and the checked edits to it."""
