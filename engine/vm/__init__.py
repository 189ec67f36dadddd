"""The virtual machine: bytecode, the values that it handles, and the machine that runs it."""
