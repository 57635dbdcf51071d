"""Solutions, their tables and their derivatives."""
