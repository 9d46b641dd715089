"""The files for an engine's makers: a bug report, and a script that shows the bug."""
