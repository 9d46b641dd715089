"""What can be diagnosed: the protocol, how it is driven, and a file for each kind."""
