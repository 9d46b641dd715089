"""Rows and images from files of any format."""
