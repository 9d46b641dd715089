"""A log of replies that were already given, each replayed through the reference."""
