"""Executables, models and the VM as users meet them."""
