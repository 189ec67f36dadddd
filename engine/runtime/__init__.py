"""The public runtime: executables, models, streams and `VirtualMachine`."""
