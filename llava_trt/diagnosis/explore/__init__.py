"""Requests and pictures of our own."""
