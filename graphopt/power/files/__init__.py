"""The files of power systems: MATLAB scripts and MAT-files, and what a case may hold."""
