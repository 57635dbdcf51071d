"""Reading and writing files: atomic writes, tables of text and versioned JSON."""
